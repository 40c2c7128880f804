"""A worker that is kept gives the verdicts of a fresh one, and goes when its files change."""

import multiprocessing
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from helpers import codes, edit, job, module_source, write
from stitch_agents.jobs import Job, Settings, Status, Target, Verify
from stitch_agents.models.reads import Reads
from stitch_runtime.importing import import_file

KEEP = Verify(keep_seconds=60, edits_first=True)


def check(pool, source, candidate=None, request=KEEP, cancel_at=None, **fields):
    """The result, whether a kept worker gave it, and the edited steps that passed before it."""
    stages, edits = [], []
    fields = {"seed": 1, "candidate": candidate and Target(str(candidate))} | fields
    running = pool.start(Job(request, Target(str(source)), str(source.parent), **fields))

    def progress(stage):
        stages.append(stage)
        if stage == cancel_at:
            running.cancel()

    result = running.wait(progress, edits.append)
    return result, "Capturing the module" not in stages, edits


def test_edits_are_judged_first_and_as_a_fresh_worker_would(pool, moved):
    cuda = moved.with_name("model_cuda.cu")
    first, was_kept, edits = check(pool, moved)
    assert first.correct and not was_kept and not edits

    edit(cuda, "1e-05f", "1e-05f * 1")
    again, was_kept, (edited,) = check(pool, moved)
    assert was_kept and edited.ids == ("norm",)
    assert replace(again, timing=None) == replace(first, timing=None)
    assert again.device == "host" or not again.timing.reliable or edited.us > 0

    edit(cuda, "+ bias_vec", "- bias_vec")  # which the module's own weights hide
    wrong, was_kept, edits = check(pool, moved)
    assert was_kept and not edits and wrong.trials == 1 and "step-diverges" in codes(wrong)

    edit(cuda, "- bias_vec", "+ bias_vec")
    other_seed, was_kept, _ = check(pool, moved, seed=2)
    fresh = job(pool, "verify", moved, seed=2)
    assert was_kept and replace(other_seed, timing=None) == replace(fresh, timing=None)


@pytest.fixture
def pair(tmp_path):
    write(tmp_path / "scale.py", "SCALE = 2\n")
    source = module_source("from scale import SCALE; return self.fc(x) * SCALE")
    new = module_source("return self.fc(x) * 2", "ModelNew")
    return write(tmp_path / "model.py", source), write(tmp_path / "new.py", new)


def test_a_change_of_an_import_or_a_setting_ends_the_worker(pool, pair):
    assert check(pool, *pair)[0].correct
    edit(pair[0].with_name("scale.py"), "2", "3")
    result, was_kept, _ = check(pool, *pair)
    assert result.status == Status.WRONG and not was_kept
    edit(pair[1], "* 2", "* 3")
    result, was_kept, _ = check(pool, *pair)
    assert result.correct and was_kept
    assert not check(pool, *pair, settings=Settings(timeout=50))[1]


def test_a_candidate_leaves_nothing_for_the_next_and_a_cancel_keeps_the_worker(pool, pair):
    source, honest = pair
    body = "nn.Linear.forward = lambda _, x: x; x.zero_(); self.fc.bias.zero_(); return x"
    vandal = write(source.with_name("vandal.py"), module_source(body, "ModelNew"))
    assert check(pool, source, vandal)[0].status == Status.WRONG
    assert codes(check(pool, *pair, cancel_at="Checking: offset +10")[0])[0] == "cancelled"
    result, was_kept, _ = check(pool, source, honest)
    assert result.correct and was_kept


def test_an_idle_worker_ends_with_all_its_processes(pool, pair):
    notes = pair[0].with_name(".pids")
    with pair[0].open("a") as file:
        file.write(f"import os\nprint(os.getpid(), file=open({str(notes)!r}, 'a'), flush=True)\n")
    assert check(pool, *pair, request=Verify(keep_seconds=0.5))[0].correct
    deadline = time.monotonic() + 60
    while any(Path("/proc", pid, "cwd").exists() for pid in notes.read_text().split()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not check(pool, *pair)[1]


@pytest.mark.parametrize(
    ("code", "changed", "counts"),
    [
        ("open(HERE / ('wei' + 'ghts.safetensors'), 'rb').close()", "weights.safetensors", True),
        ("load_file(HERE / 'weights.safetensors')", "weights.safetensors", True),
        ("(HERE / 'later.pt').exists()", "later.pt", True),
        ("[*HERE.glob('*.npy')]", "new.npy", True),
        ("with suppress(ImportError): import an_optional_one", "an_optional_one.py", True),
        ("[*HERE.glob('*.npy')]", "model_cuda.cu", False),
        ("open(HERE / ('l' + 'og'), 'w').close()", "log", False),
        ("pass", "unrelated.py", False),
    ],
)
def test_what_the_code_reads_is_noticed(tmp_path, code, changed, counts):
    """In a fork, since an audit hook cannot be removed, and would slow all later tests."""
    save_file({"a": torch.ones(1)}, tmp_path / "weights.safetensors")
    head = "from contextlib import suppress\nfrom pathlib import Path\n"
    head += "from safetensors.torch import load_file\nHERE = Path(__file__).parent\n"
    source = write(tmp_path / "reader.py", f"{head}{code}\n")
    forking = multiprocessing.get_context("fork")
    seen = forking.SimpleQueue()

    def observe():
        sys.path.append(str(tmp_path))
        with (reads := Reads()).noting():
            import_file(source)
        before = reads.have_changed()
        (tmp_path / changed).write_bytes(b"")
        seen.put((before, reads.have_changed()))

    (child := forking.Process(target=observe)).start()
    child.join()
    assert child.exitcode == 0 and seen.get() == (False, counts)
