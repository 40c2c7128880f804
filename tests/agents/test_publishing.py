"""Only what passed reaches the user's module, and nothing of theirs is lost on the way."""

import os
from pathlib import Path

import pytest

from helpers import SMALL_MODEL, codes, edit, job, write
from stitch_agents.coder import kernelbench
from stitch_runtime import cache, support
from stitch_runtime.build import HOST, build, build_ahead

UNDECIDABLE = SMALL_MODEL.replace("torch.tanh(self.norm(y)) * 2", "y.clamp(0, 0)")


def test_a_draft_that_did_not_pass_can_be_read_and_is_not_imported(pool, moved):
    names = ("model_cuda.py", "model_cuda.cu")
    before = {name: moved.with_name(name).read_bytes() for name in names}
    result = job(pool, "run", write(moved, UNDECIDABLE))
    assert not result.correct and "draft-kept" in codes(result)
    assert {name: moved.with_name(name).read_bytes() for name in names} == before
    draft = moved.with_name("model_cuda.cu.failed")
    assert result.files["draft_cuda"] == str(draft) and "module" not in result.files
    assert "stitch::define" in draft.read_text()
    assert all(Path(finding.file).is_file() for finding in result.findings)

    assert job(pool, "run", write(moved, SMALL_MODEL)).correct
    assert not list(moved.parent.glob("*.failed"))


def test_the_kernelbench_file_replaces_only_what_stitch_wrote(pool, moved):
    own = write(moved.with_name("model_kernelbench.py"), "# my own ModelNew\n")
    assert codes(job(pool, "run", moved, kernelbench=True)) == ["hand-edited"]
    assert job(pool, "run", moved, kernelbench=True, force=True).correct
    assert own.with_name(f"{own.name}.1.bak").read_text() == "# my own ModelNew\n"
    assert not kernelbench.is_edited(own)
    own.write_bytes(own.read_bytes().replace(b"\n", b"\r\n"))
    assert not kernelbench.is_edited(own)
    edit(own, "    pass", "    mine = 1")
    assert kernelbench.is_edited(own)


def test_files_are_on_the_disk_before_they_are_renamed(tmp_path, monkeypatch):
    path, synced = write(tmp_path / "kept", "old"), []

    def note(descriptor):
        synced.append((Path(f"/proc/self/fd/{descriptor}").resolve().name, path.read_text()))

    monkeypatch.setattr(os, "fsync", note)
    support.write_atomically({path: b"new"})
    assert (synced[0], synced[-1]) == (("kept", "old"), (tmp_path.name, "new"))


@pytest.mark.parametrize("damaged", [b"", b"who", bytes(5)])
def test_a_damaged_cache_entry_is_made_again(tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("STITCH_CACHE_DIR", str(tmp_path))
    cache.fetch("key", ".so", lambda path: path.write_text("whole")).write_bytes(damaged)
    assert cache.fetch("key", ".so", lambda path: path.write_text("whole")).read_text() == "whole"


def test_a_damaged_library_that_was_built_ahead_is_not_used(moved):
    cuda = moved.with_name("model_cuda.cu")
    shipped = build_ahead(cuda, HOST)
    assert build(cuda, HOST) == shipped
    shipped.write_bytes(shipped.read_bytes()[:-100])
    assert build(cuda, HOST) != shipped
