import pytest
import torch

from helpers import Function, planned
from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends import tracer


def endless(_, x):
    while True:
        x = x + 1


def test_too_long_a_forward_is_refused_before_export(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_NODES", 50)
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it was exported"))
    with pytest.raises(CaptureError, match="more than 50") as refused:
        planned(Function(endless), torch.rand(4, 8))
    assert (refused.value.file, refused.value.line) == (
        __file__,
        endless.__code__.co_firstlineno + 2,
    )


def test_calls_that_do_nothing_do_not_count(monkeypatch):
    def idle(_, x):
        for _ in range(60):
            x = x.contiguous()
        return x + 1

    monkeypatch.setattr(tracer, "MAX_NODES", 50)
    assert planned(Function(idle), torch.rand(4, 8)).steps
