import pytest
import torch

from helpers import Function, assert_compiles, assert_matches, randomised, stitch
from stitch_compiler.passes import narrow_choice, routing


@pytest.fixture
def always_direct(monkeypatch):
    """Each narrow convolution wins its choice, however small it is."""
    monkeypatch.setattr(routing, "MIN_GEMM", 0)
    monkeypatch.setattr(narrow_choice, "choose", lambda *_: narrow_choice.DIRECT)


@pytest.fixture
def check(tmp_path, device, monkeypatch, strict):
    """Stitch, and compare at the example's batch size and two others, in both thread orders."""

    def run(
        function,
        *inputs,
        batches=(1, 5),
        tolerance=2e-5,
        whole=True,
        nvcc=True,
        options=None,
        axes=None,
        precision="match",
        **parts,
    ):
        tf32 = (options or {}).get("tf32_convolutions", False)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
        module = randomised(Function(function, **parts))
        pair = stitch(
            tmp_path,
            module,
            *inputs,
            axes=axes,
            precision=precision,
            options={"tf32_convolutions": False, **(options or {})},
        )
        if whole:
            assert [s.node.call["operator"] for s in pair.plan.steps if s.kind == "fallback"] == []
        original, drop_in = pair.instances(device)
        for number, batch in enumerate((None, None, *batches)):
            monkeypatch.setenv("STITCH_HOST_ORDER", "reverse" if number % 2 else "forward")
            rows = [x if batch is None else x[torch.arange(batch) % len(x)] for x in inputs]
            given = [x.to(device) for x in rows]
            assert_matches(drop_in(*given), original(*given), tolerance)
        if device == "cpu" and nvcc:
            assert_compiles(pair.cuda)
        return pair

    return run
