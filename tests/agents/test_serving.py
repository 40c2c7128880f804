"""`stitch(model)` without an example, and the backend of `torch.compile`."""

import copy
import gc
import pickle
import re
import tomllib
import weakref
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn

from helpers import ROOT, Function, assert_matches
from stitch_agents import stitch, summary
from stitch_runtime import FallbackWarning, StitchError, cache, fallbacks
from stitch_runtime.importing import import_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.usefixtures("served")


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def layer():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval().to(DEVICE)


def eagerly(model, *args):
    return copy.deepcopy(model)(*args)


@pytest.fixture
def no_worker(monkeypatch):
    """Call it to have any later job fail the test."""
    target = "stitch_agents.serving.store._pool"
    return lambda: monkeypatch.setattr(target, lambda _: pytest.fail("it compiled"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared by the tests that need only the program of `layer`."""
    return tmp_path_factory.mktemp("layer")


def test_the_cache_serves_another_model_and_holds_no_values(tmp_path, monkeypatch, no_worker):
    usual = cache.folder
    (tmp_path / "verdicts").mkdir()
    ours = ("programs", "verdicts")
    monkeypatch.setattr(cache, "folder", lambda k: tmp_path / k if k in ours else usual(k))
    model, x = stitch(layer()), randn(3, 8)
    assert_matches(model(x), eagerly(model, x))
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"__global__" in stored
    for tensor in (x, *model.parameters()):
        assert tensor.cpu().numpy().tobytes()[:16] not in stored
        assert f"{tensor.flatten()[0].item():.9f}"[:8].encode() not in stored
    no_worker()
    other, x = stitch(layer()), randn(70, 8)
    assert_matches(other(x), eagerly(other, x))


def test_changes_to_the_model_are_followed(folder):
    model, x = stitch(layer(), out=folder), randn(3, 8)
    changes = (
        lambda: None,
        lambda: model[0].weight.data.mul_(2),
        lambda: model.load_state_dict(layer().state_dict(), assign=True),
        lambda: setattr(model[0].bias, "data", randn(8)),
        lambda: model[0].register_forward_hook(lambda _, __, y: -y),
    )
    for change in changes:
        change()
        assert_matches(model(x), eagerly(model, x))
    assert summary(model).cuda_calls == len(changes)


def test_a_model_can_be_pickled_stitched_again_and_freed(folder):
    model, x = stitch(stitch(layer()), out=folder), randn(3, 8)
    assert_matches(model(x), pickle.loads(pickle.dumps(model))(x))
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    gc.collect()
    assert memory() is None


def test_an_edit_is_verified_before_it_is_served(tmp_path):
    x = randn(3, 8)
    stitch(layer(), out=tmp_path)(x)
    (cuda,) = tmp_path.glob("*.cu")
    edited = re.sub(r"\btanh(?=f?\()", "sin", cuda.read_text())
    cuda.write_text(edited)
    with pytest.raises(StitchError, match=r"its program did not pass .*tolerance"):
        stitch(layer(), out=tmp_path)(x)
    assert cuda.read_text() == edited


def test_calls_that_cannot_be_served_run_the_original_and_are_counted(folder, monkeypatch):
    model, x = stitch(layer(), out=folder), randn(3, 8)
    model(x)
    monkeypatch.delenv("STITCH_STRICT")
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="gradients are wanted"):
        model(x).sum().backward()
    assert model[0].weight.grad is not None
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(randn(3, 5))
    monkeypatch.setenv("STITCH_STRICT", "1")
    model(x)
    text = str(summary(model))
    assert "2 of 3 calls ran in CUDA" in text and "PyTorch, because gradients" in text
    assert len(text.splitlines()) == 3


def test_an_argument_object_is_changed_and_views_stay_views(tmp_path):
    class Memory:
        def __init__(self):
            self.steps, self.total, self.seen = 2, torch.zeros(4, device=DEVICE), randn(2, 4)

    def step(_, x, memory):
        memory.steps += 3
        memory.total.add_(x * memory.steps)
        memory.seen = torch.cat([memory.seen, x.exp()[None]])
        return memory.seen[-1], memory.total.view(2, 2)

    model, ours = stitch(Function(step), out=tmp_path), Memory()
    theirs = copy.deepcopy(ours)
    for x in randn(5, 4):
        for results in (model(x.clone(), ours), step(None, x, theirs)):
            results[0].add_(1)
            results[1].neg_()
        assert ours.steps == theirs.steps
        assert_matches((ours.total, ours.seen), (theirs.total, theirs.seen))
    assert len([*tmp_path.glob("*.cu")]) <= 2


def test_a_counter_on_the_cpu_is_copied_only_if_it_moves(device, tmp_path):
    def step(_, x, counter):
        moved = counter.to(x.device)
        return x * moved.add_(2), moved

    x, ours, theirs = torch.randn(3, 8, device=device), torch.tensor(5), torch.tensor(5)
    assert_matches(stitch(Function(step), out=tmp_path)(x, ours), step(None, x, theirs))
    assert ours == theirs


@pytest.fixture
def backend():
    """As the entry point names it, which an editable install may predate."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    return EntryPoint("stitch", points["torch_dynamo_backends"]["stitch"], "").load()


def test_torch_compile_runs_the_graphs_on_both_sides_of_a_break(backend, tmp_path):
    def function(x):
        y = x.exp()
        return y.sin() if y.sum().item() > 0 else y

    compiled = torch.compile(function, backend=backend, options={"out": tmp_path})
    before, x = summary().cuda_calls, randn(3, 8)
    assert_matches(compiled(x), function(x))
    assert summary().cuda_calls == before + 2


def test_a_float_that_dynamo_leaves_open_is_never_stale(backend, tmp_path):
    options = {"backend": backend, "dynamic": True, "options": {"out": tmp_path}}
    compiled, x = torch.compile(lambda x, slope: (x * slope).sin(), **options), randn(3, 8)
    for slope in (0.5, 2.5, 0.5):
        assert_matches(compiled(x, slope), (x * slope).sin())


def test_a_model_with_a_graph_break_is_not_counted_as_all_cuda(tmp_path, monkeypatch):
    monkeypatch.delenv("STITCH_STRICT")
    monkeypatch.setattr("stitch_runtime.binding.strict", lambda: True)  # for the shim alone
    model = stitch(Function(lambda _, x: x if (x * x).sum().item() > 9 else x[:1]), out=tmp_path)
    with pytest.warns(FallbackWarning, match="cannot trace it as one graph"):
        shapes = [len(model(torch.full([3], n, device=DEVICE))) for n in (1.0, 2.0, 1.0)]
    assert shapes == [1, 3, 1] and len([*tmp_path.glob("*.cu")]) == 1
    assert (summary(model).calls, summary(model).cuda_calls) == (3, 0)


def test_a_model_that_is_compiled_before_or_after_runs_its_cuda(folder):
    """transformers compiles `__call__` itself, for a static cache on a GPU."""
    inner, x, graphs = layer(), randn(3, 8), []

    def record(graph, _):
        graphs.append(graph)
        return graph

    model = torch.compile(inner, backend=record)
    assert stitch(model, out=folder) is model
    assert_matches(model(x), eagerly(inner, x))
    assert_matches(torch.compile(inner.__call__, backend=record)(x), eagerly(inner, x))
    assert summary(model).cuda_calls == 2 and not graphs


def test_a_generated_module_runs_its_cuda_unless_the_graph_must_be_whole(moved, monkeypatch):
    source, graphs = import_file(moved), []
    original = source.Model().eval().to(DEVICE)
    model = copy.deepcopy(original)
    model.__class__ = import_file(moved.with_name("model_cuda.py")).Model
    inputs = [x.to(DEVICE) for x in source.get_inputs()]

    def compiled(**options):
        def record(graph, _):
            graphs.append(len(graph.graph.find_nodes(op="placeholder")))
            return graph

        torch._dynamo.reset()
        return torch.compile(lambda *given: model(*given) + 1, backend=record, **options)

    assert_matches(compiled()(*inputs), original(*inputs) + 1)
    assert graphs == [1] and not fallbacks(model)
    monkeypatch.delenv("STITCH_STRICT")
    assert_matches(compiled(fullgraph=True)(*inputs), original(*inputs) + 1)
    assert graphs[1] > 1


def test_a_class_from_a_cell_that_is_run_again(folder):
    cell = """
class Net(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))
model = stitch(Net(nn.Linear(8, 8), nn.Tanh()).to(x.device), out=out)
"""
    names = {"__name__": "__main__", "nn": nn, "stitch": stitch, "out": folder, "x": randn(3, 8)}
    for _ in range(2):
        exec(compile(cell, "<cell>", "exec"), names)
        model, x = names["model"], names["x"]
        assert_matches(model(x), model[0](x).tanh())
        assert summary(model).cuda_calls == 1


def test_bad_arguments_are_named():
    with pytest.raises(StitchError, match="precision is 'exact'"):
        stitch(layer(), precision="exact")
    with pytest.raises(StitchError, match="needs a folder"):
        stitch(layer(), (randn(3, 8),))
    with pytest.raises(StitchError, match="not given to stitch"):
        summary(layer())
