"""A kill, a full disk or a read-only folder leaves the user's files and the last pair whole."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from helpers import codes, edit, job, write
from stitch_agents.jobs import Job, Run, Status, Target
from stitch_agents.jobs.files import edited_files
from stitch_runtime.importing import import_file
from stitch_runtime.support import finish_writes, write_atomically

KILL_AT_EVENT = """
import itertools, os, sys
def kill_at(folder, moment, count=itertools.count()):
    def hook(event, args):
        is_write = event in ("os.rename", "os.mkdir", "os.rmdir", "os.remove", "os.chmod")
        is_write |= event == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR))
        if is_write and str(args[0]).startswith(folder) and next(count) == moment:
            os.kill(os.getpid(), 9)
    sys.addaudithook(hook)
"""


def contents(folder):
    """Hidden drafts aside."""
    paths = (path for path in folder.rglob("*") if "/.stitch-" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def killed_write(folder, moment):
    """Whether it got to its end."""
    script = f"""{KILL_AT_EVENT}
from pathlib import Path
from stitch_runtime.support import write_atomically
kill_at({str(folder)!r}, {moment})
write_atomically({{Path({str(folder)!r}, name): b"new" for name in ("a.cu", "a.py")}})
"""
    status = subprocess.run([sys.executable, "-c", script]).returncode
    assert status in (0, -signal.SIGKILL)
    return status == 0


def test_two_files_change_together_whenever_the_kill_comes(tmp_path):
    seen = []
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        write_atomically({folder / name: b"old" for name in ("a.cu", "a.py")})
        is_done = killed_write(folder, moment)
        seen.append(tuple(text for _, text in sorted(contents(folder).items())))
        if seen[-1] == (b"old", b"new"):
            edited = shutil.copytree(folder, tmp_path / "edited")
            (edited / "a.cu").write_bytes(b"mine")
            finish_writes(edited)
            assert contents(edited) == {"a.cu": b"mine", "a.py": b"new"}
        finish_writes(folder)
        assert {*contents(folder).values()} in ({b"old"}, {b"new"})
        if is_done:
            break
    assert [*dict.fromkeys(seen)] == [(b"old", b"old"), (b"old", b"new"), (b"new", b"new")]
    assert sorted(os.listdir(folder)) == ["a.cu", "a.py"]


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    (real := write(tmp_path / "real.py", "old")).chmod(0o750)
    (link := tmp_path / "link.py").symlink_to(real)
    write_atomically({link: b"new"})
    assert link.is_symlink() and (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o750)


def restitching(source):
    """A job that writes another module than the one that is there."""
    return Job(Run(), Target(str(source)), str(source.parent), precision="fast", seed=1)


def assert_nothing_is_lost(source, before):
    wrapper = source.with_name("model_cuda.py")
    import_file(wrapper)
    assert edited_files(wrapper) == [], "the two files are not of one module"
    after = contents(source.parent)
    assert after.keys() == before.keys()
    assert {name for name in before if after[name] != before[name]} in (
        set(),
        {"model_cuda.py", "model_cuda.cu"},
    )


def as_script(source, lines):
    """Has the job's own process run these, without changing what was stitched."""
    edit(source, "def get_inputs():\n", f"def get_inputs():\n    exec({lines!r}, {{}})\n")


@pytest.mark.parametrize("moment", [2, 6, 7, 8])
def test_a_kill_while_the_module_is_written(pool, moved, moment):
    once = "import sys\nif not hasattr(sys, 'armed'):\n    sys.armed = True\n    "
    as_script(moved, f"{KILL_AT_EVENT}{once}kill_at({str(moved.parent)!r}, {moment})")
    before = contents(moved.parent)
    result = pool.start(restitching(moved)).wait()
    assert result.status == Status.UNDECIDED
    assert result.findings[0].message.startswith("Saving the files: the worker died of SIGKILL")
    assert_nothing_is_lost(moved, before)


STAGES = ["Planning", "Writing", "Running", "Building", "Conditioning", "Checking repeated"]
KILL_IN_STAGE = """
import itertools, os, sys
from stitch_agents.models.context import Context

def report(context, stage, report=Context.report, calls=itertools.count(), **more):
    report(context, stage, **more)
    if stage.startswith({stage!r}):
        sys.setprofile(lambda *_: next(calls) == {calls} and os.kill(os.getpid(), 9))

Context.report = report
"""


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_a_seeded_moment_of_each_stage(pool, moved, stage, seed):
    clean, calls = moved.read_text(), random.Random(f"{stage} {seed}").randrange(5000)
    as_script(moved, KILL_IN_STAGE.format(stage=stage, calls=calls))
    before = contents(moved.parent)
    assert codes(pool.start(restitching(moved)).wait()) == ["worker-ended"]
    assert_nothing_is_lost(moved, before)
    if stage == "Building":  # which leaves the most behind
        moved.write_text(clean)
        assert job(pool, "verify", moved).correct


ON_A_SMALL_DISK = """
import json, os, shutil, subprocess, sys
from contextlib import suppress
from pathlib import Path
from stitch_agents.jobs import Job, Run, Settings, Target, Verify
from stitch_agents.jobs.workers.pool import Pool

project, disk = map(Path, sys.argv[1:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", disk], check=True)
work = shutil.copytree(project, disk / "work")
files = lambda: {path: path.is_file() and path.read_bytes() for path in work.rglob("*")}
before, told = files(), {}

def do(name, request, **fields):
    result = pool.start(Job(request, Target(str(work / "model.py")), str(work), **fields)).wait()
    told[name] = [result.status, " ".join(f.message for f in result.findings), files() == before]

def fill(leave):
    with suppress(OSError), open(disk / "filler", "wb", 0) as filler:
        while True:
            filler.write(bytes(4096))
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - leave)

with Pool() as pool:
    fill(0)
    do("full", Run(), precision="fast")
    fill(4096)
    do("room for one file", Run(), precision="fast")
    do("full cache", Verify(), settings=Settings(environment={"STITCH_CACHE_DIR": f"{disk}/c"}))
    subprocess.run(["mount", "-o", "remount,bind,ro", disk], check=True)
    do("read-only", Run(), precision="fast")
    do("read-only verify", Verify())
print(json.dumps(told))
"""
UNSHARE = ["unshare", "--map-root-user", "--mount"]


def test_a_full_disk_and_a_read_only_folder(small_project, tmp_path):
    if subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("this system lets no user mount a disk of their own")
    command = [*UNSHARE, sys.executable, "-c", ON_A_SMALL_DISK, small_project, tmp_path]
    told = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for name, (status, words) in {
        "full": (Status.BAD_INPUT, "No space left"),
        "room for one file": (Status.BAD_INPUT, "No space left"),
        "full cache": (Status.UNDECIDED, "No space left on device. STITCH_CACHE_DIR"),
        "read-only": (Status.BAD_INPUT, "Read-only file system"),
        "read-only verify": (Status.CORRECT, ""),
    }.items():
        assert (told[name][0], words in told[name][1], told[name][2]) == (status, True, True), told


def test_without_a_home_the_cache_is_temporary(tmp_path):
    script = "from stitch_runtime import cache; print(cache.fetch('a', '.o', lambda p: p.touch()))"
    environment = {k: v for k, v in os.environ.items() if k != "STITCH_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(write(tmp_path / "file", "")), "TMPDIR": str(tmp_path)}
    made = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert made.startswith(f"{tmp_path}/stitch-cache-") and os.listdir(tmp_path) == ["file"]
