import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from helpers import SMALL_MODEL, codes, job, write
from stitch_agents.jobs import Job, JobError, Settings, Target, Verify
from stitch_agents.jobs.sandbox import UNCONFINED, Sandbox, can_confine_forks
from stitch_runtime.build.toolchain import output_of


def command_of(name, scratch):
    scratch.mkdir(exist_ok=True)
    command = Sandbox(name).command(scratch)
    if not output_of(*command, "echo", "started"):
        pytest.skip(f"{name} cannot start here")
    return command


def run(command, code):
    return subprocess.run([*command, sys.executable, "-c", code], capture_output=True, text=True)


@pytest.fixture(params=["bubblewrap", "Landlock"])
def confined(request, tmp_path):
    return command_of(request.param, tmp_path / "scratch")


@pytest.mark.parametrize(
    "harm",
    [
        "open(p, 'w')",
        "os.truncate(p, 0)",
        "os.remove(p)",
        "os.rename(p, 'scratch/taken')",
        "os.chmod(p, 0)",
        "os.link(p, 'scratch/link'); open('scratch/link', 'w')",
    ],
)
def test_files_outside_the_scratch_folder_stay_as_they_are(confined, tmp_path, harm):
    mode = (kept := write(tmp_path / "kept", "mine")).stat().st_mode
    start = f"import os; os.chdir({str(tmp_path)!r}); open('scratch/own', 'w'); p = 'kept'"
    run(confined, f"{start}; {harm}")
    assert (kept.read_text(), kept.stat().st_mode) == ("mine", mode)
    assert (tmp_path / "scratch" / "own").exists()


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_no_server_of_the_machines_is_reached(confined, kind):
    with socket.socket(type=kind) as ours:
        ours.bind(("127.0.0.1", 0))
        ours.setblocking(False)
        if kind == socket.SOCK_STREAM:
            ours.listen()
        code = f"import socket; print('ran'); s = socket.socket(type={int(kind)}); "
        assert run(confined, code + f"s.connect({ours.getsockname()}); s.send(b'x')").stdout
        with pytest.raises(BlockingIOError):
            ours.accept() if kind == socket.SOCK_STREAM else ours.recv(1)


def test_bubblewrap_has_a_loopback_of_its_own_for_nsys(tmp_path):
    code = "from socket import *; s = create_server(('127.0.0.1', 0))"
    code += "; create_connection(s.getsockname())"
    assert run(command_of("bubblewrap", tmp_path), code).returncode == 0


def test_where_bubblewrap_is_blocked_landlock_confines_the_candidate(pool, moved, tmp_path):
    command_of("Landlock", tmp_path / "scratch")
    write(tmp_path / "bin" / "bwrap", "#!/bin/sh\nexit 1\n").chmod(0o755)
    blocked = Settings(environment={"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"})
    result = job(pool, "verify", moved, sandbox=True, settings=blocked)
    assert result.correct, result.findings
    writes = SMALL_MODEL.replace("y = ", f"open({str(tmp_path / 'escaped')!r}, 'w'); y = ")
    candidate = write(tmp_path / "writes.py", writes)
    result = job(pool, "verify", moved, candidate, sandbox=True, settings=blocked)
    assert codes(result)[0] == "exception" and "Permission denied" in result.findings[0].message
    assert not (tmp_path / "escaped").exists()


@pytest.mark.skipif(not can_confine_forks(), reason="Landlock is missing or old")
def test_screened_code_is_checked_in_a_fork_that_confines_itself(pool, moved, tmp_path):
    escape = f"open({str(tmp_path / 'escaped')!r}, 'w')"
    candidate = write(tmp_path / "writes.py", SMALL_MODEL.replace("y = ", f"{escape}; y = "))
    given = Job(Verify(trusted_cuda=""), Target(str(moved)), str(tmp_path), sandbox=True)
    assert (result := pool.start(given).wait()).correct, result.findings
    result = pool.start(replace(given, candidate=Target(str(candidate)))).wait()
    assert codes(result)[0] == "exception" and "Permission denied" in result.findings[0].message
    assert not (tmp_path / "escaped").exists()


def test_without_a_sandbox_nothing_runs_until_the_user_says_so(monkeypatch):
    monkeypatch.delenv(UNCONFINED, raising=False)
    with pytest.raises(JobError, match=UNCONFINED):
        Sandbox("none").command(Path())
    monkeypatch.setenv(UNCONFINED, "1")
    assert Sandbox("none").command(Path()) == []
