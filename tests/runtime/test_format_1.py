"""A generated module of format 1, and a pickle of its instance, still open and run."""

import copy
import shutil
import sys

import pytest
import torch

from helpers import ROOT, assert_matches, edit
from stitch_runtime import StitchError
from stitch_runtime.importing import forget, import_file


@pytest.fixture
def folder(tmp_path, monkeypatch, strict):
    stored = shutil.copytree(ROOT / "tests/agents/format_1", tmp_path / "stored")
    monkeypatch.syspath_prepend(stored)
    for name in ("model", "model_cuda"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield stored
    for path in stored.glob("*.py"):
        forget(path)


def test_its_pickle_runs_and_later_changes_are_noticed(folder, device, monkeypatch):
    module = torch.load(folder / "instance.pt", weights_only=False).to(device)
    original, x = import_file(folder / "model.py").Model, torch.randn(5, 4, device=device)
    for _ in range(2):
        twin = copy.deepcopy(module)
        assert_matches((module(x), module.seen), (original.forward(twin, x), twin.seen))
        module.norm.weight.data.mul_(2)
    monkeypatch.setattr(module.norm, "forward", torch.relu)
    with pytest.raises(StitchError, match="does not compute what was stitched"):
        module(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda module, source: setattr(module.norm, "eps", 1.0), "norm.eps is 1.0"),
        (lambda module, source: setattr(import_file(source), "SCALE", 3), "SCALE is 3"),
        (lambda module, source: edit(source, "-1, 2", "-1, 5"), "model.py changed"),
    ],
)
def test_its_first_call_is_held_to_what_it_recorded(folder, change, cause):
    module = import_file(folder / "model_cuda.py").Model().eval()
    change(module, folder / "model.py")
    with pytest.raises(StitchError, match=cause):
        module(torch.randn(5, 4))


@pytest.mark.parametrize("gain", [1, 1.01])
def test_code_that_it_has_no_hash_of_is_held_to_its_results(folder, device, monkeypatch, gain):
    forward = torch.nn.BatchNorm1d.forward
    monkeypatch.setattr(torch.nn.BatchNorm1d, "forward", lambda *a: forward(*a) * gain)
    module = import_file(folder / "model_cuda.py").Model().eval().to(device)
    twin, x = copy.deepcopy(module), torch.randn(5, 4, device=device)
    for _ in range(2):
        if gain == 1:
            assert_matches(module(x), import_file(folder / "model.py").Model.forward(twin, x))
        else:
            with pytest.raises(StitchError, match=r"test_format_1\.py may have changed"):
                module(x)
        assert_matches(module.seen, twin.seen)
