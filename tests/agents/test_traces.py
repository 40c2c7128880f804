"""A trace is checked against eager PyTorch, and is used again only where it would be made again."""

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches
from stitch_agents import stitch
from stitch_agents.serving.backend import Backend
from stitch_runtime import FallbackWarning, cache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHIFT = 0.0


class Scaled(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.fc = scale, nn.Linear(4, 4, device=DEVICE)

    def finish(self, y, power=1.0):
        return y * power + SHIFT

    def forward(self, x):
        return self.finish(self.fc(x) * self.scale)


@pytest.fixture
def traced(scripted_programs, tmp_path, monkeypatch):
    """Grows with each trace, which is stored in an empty cache."""
    usual, compile_graph, graphs = cache.folder, Backend.__call__, []
    monkeypatch.setattr(cache, "folder", lambda kind: tmp_path if kind == "traces" else usual(kind))
    monkeypatch.setattr(
        Backend, "__call__", lambda *given: graphs.append(1) or compile_graph(*given)
    )
    return graphs


def test_a_stored_trace_serves_only_a_model_that_is_the_same(traced, monkeypatch, tmp_path):
    """Each change is too small for the comparison with eager to notice."""

    def traces(model, rows=3):
        x, before = torch.randn(rows, 4, device=DEVICE), len(traced)
        assert torch.equal(stitch(model)(x), model.forward(x))
        return len(traced) - before

    assert [traces(Scaled()), traces(Scaled(), rows=9)] == [1, 0]
    assert traces(Scaled(1.00001)) == 1
    monkeypatch.setitem(globals(), "SHIFT", 1e-5)
    assert traces(Scaled()) == 1
    monkeypatch.setattr(Scaled.finish, "__defaults__", (1.00001,))
    assert traces(Scaled()) == 1
    monkeypatch.setattr(Scaled, "finish", lambda _, y: y * 1.00002)
    assert [traces(Scaled()), traces(Scaled())] == [1, 0]
    for file in tmp_path.rglob("*.pickle"):
        file.write_bytes(file.read_bytes()[:100])
    assert traces(Scaled()) == 1


def library(body):
    """Code that is not the user's, and so may ask whether it is being compiled."""
    exec(
        compile(f"def step(_, x, log):\n    {body}", "<library>", "exec"), names := {"torch": torch}
    )
    return names["step"]


@pytest.mark.parametrize(
    ("body", "where"),
    [
        ("return x * (2 if torch.compiler.is_compiling() else 3)", "result"),
        ("log.append(torch.compiler.is_compiling()); return x * 3", "args.1.0"),
    ],
)
def test_a_graph_that_is_not_eagers_is_never_served(body, where, traced, monkeypatch):
    monkeypatch.delenv("STITCH_STRICT")
    monkeypatch.setattr("stitch_runtime.binding.strict", lambda: True)
    model, x = stitch(Function(library(body))), torch.randn(3, 4, device=DEVICE)
    logs = [[], []]
    with pytest.warns(FallbackWarning, match=f"eager PyTorch differ in {where}"):
        results = [model(x, log) for log in logs]
    assert_matches(results, [x * 3] * 2)
    assert logs in ([[], []], [[False], [False]])


def test_the_check_repeats_no_effect(traced):
    model, x, seen = Scaled(), torch.randn(3, 4, device=DEVICE), []
    model.fc.register_forward_hook(lambda _, __, y: seen.append(y))
    counter = Function(lambda self, x: x + self.calls.add_(1), calls=torch.zeros(4, device=DEVICE))
    stitch(model)(x), stitch(counter)(x)
    assert len(seen) == 1 and counter.calls.tolist() == [1] * 4
