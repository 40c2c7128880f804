"""Where PyTorch turns out more exact than its flags or autocast demand, Stitch must be too."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from helpers import SMALL_MODEL, codes, edit, job, module_source, planned, stitch, write
from stitch_agents.jobs import Finding
from stitch_agents.planner.rules import _more_exact
from stitch_agents.verifier.interpreter import RoundingToTf32
from stitch_compiler.plan import plan
from stitch_runtime.importing import import_file

EXACT_ALL_THE_SAME = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 64, 7)

    def forward(self, x):
        # PyTorch's own kernel, which is not cuDNN's, runs in true float32.
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
            return self.conv(x).relu()


def get_inputs():
    return [torch.rand(8, 3, 80, 80)]
"""

WHOLE_NUMBERS = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)
        self.conv.weight.data.sign_()
        self.norm.weight.data.uniform_(1, 2)

    def forward(self, x):
        return self.norm(self.conv(x))


def get_inputs():
    return [torch.randint(16, (2, 32, 16, 16)).float()]
"""

OUTSIDE_AUTOCAST = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.randn(64, 64) * 20)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return (x @ self.frequencies).sin()


def get_inputs():
    return [torch.rand(32, 64)]
"""

SATURATING = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(24, 72, 1, bias=False), nn.BatchNorm2d(72)
        self.bfloat16()

    def forward(self, x):
        y = self.norm(self.conv(x))
        return y / (1 + y.abs())  # bounded, though none of its operators is


def get_inputs():
    return [torch.randn(2, 24, 31, 33).bfloat16()]
"""

BARELY_MOVING = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64)

    def forward(self, x):
        return 300 + self.fc(x).tanh()


def get_inputs():
    return [torch.rand(32, 64)]
"""


def test_what_the_fast_bound_cannot_judge_becomes_a_match_pair(pool, tmp_path):
    source = write(tmp_path / "model.py", BARELY_MOVING)
    result = job(pool, "run", source, precision="fast")
    assert (result.correct, result.precision, result.bound) == (True, "match", 1e-4)
    assert codes(result).count("replanned") == 1
    again = job(pool, "verify", source)
    assert (again.correct, again.precision) == (True, "match")
    assert codes(job(pool, "verify", source, precision="fast"))[0] == "cannot-judge"


def test_what_neither_bound_can_judge_stays_undecided(pool, tmp_path):
    source = write(tmp_path / "model.py", BARELY_MOVING.replace("300", "3e5"))
    result = job(pool, "run", source, precision="fast")
    assert result.correct is None and codes(result)[0] == "cannot-judge"


@pytest.mark.parametrize("rows", [32, 1 << 18], ids=["library", "generated"])
def test_a_miss_of_the_fast_bound_is_planned_again_in_float32(pool, tmp_path, rows):
    source = write(tmp_path / "model.py", OUTSIDE_AUTOCAST.replace("(32, 64)", f"({rows}, 64)"))
    result = job(pool, "run", source, precision="fast")
    assert result.correct and result.bound == 1e-2, result.findings
    (told,) = (finding.message for finding in result.findings if finding.code == "replanned")
    assert "Output is wrong in trial" in told
    again = job(pool, "verify", source)
    assert again.correct and again.precision == "fast" and again.bound >= 1e-2, again.findings


def test_a_plan_within_the_fast_bound_keeps_bfloat16(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", SMALL_MODEL), precision="fast")
    assert result.correct and result.error > 1e-4, result.findings
    assert "replanned" not in codes(result)


def test_a_miss_with_tf32_in_a_generated_kernel_is_planned_again(pool, tmp_path):
    # TF32 holds these weights exactly, until BatchNorm is folded into them.
    result = job(pool, "run", write(tmp_path / "model.py", WHOLE_NUMBERS))
    assert result.correct and "replanned" in codes(result), result.findings
    assert "MmaPrecision::float16" not in (tmp_path / "model_cuda.cu").read_text()


def test_a_miss_with_a_scale_folded_into_16_bit_weights_is_planned_again(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", SATURATING))
    assert result.correct and codes(result).count("replanned") == 1, result.findings


@pytest.mark.gpu
def test_a_forward_that_turns_cudnn_off_gets_an_exact_first_plan(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", EXACT_ALL_THE_SAME))
    assert result.correct and result.bound == 1e-4, result.findings
    assert "replanned" not in codes(result)
    assert "MmaPrecision::split" in (tmp_path / "model_cuda.cu").read_text()


class SmallBatchesInFloat32(TorchFunctionMode):
    """Stands in for cuDNN, which the CPU lacks."""

    def __init__(self, exact):
        super().__init__()
        self.exact = exact

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_exact = "conv" not in str(func) or len(args[0]) in self.exact
        with nullcontext() if is_exact else RoundingToTf32({"tf32"}):
            return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def tf32_plan():
    layers = nn.ConvTranspose2d(32, 32, 3, padding=1), nn.Conv2d(32, 8, 3, stride=2, padding=1)
    return planned(nn.Sequential(*layers), torch.empty(40, 32, 6, 6))


def after_a_miss(made, exact):
    context = SimpleNamespace(on_gpu=True, device=torch.device("cpu"))
    with SmallBatchesInFloat32(exact):
        return _more_exact(context, made, Finding("wrong-result", "error", ""))[0]


@pytest.mark.parametrize(
    ("exact", "least"), [([1], 2), ([1, 2, 3], 4), ([1, 3], 4), (range(8), 8), (range(36), 40)]
)
def test_tf32_is_kept_from_the_batch_size_on_where_pytorch_uses_it(tf32_plan, exact, least):
    options = after_a_miss(tf32_plan, exact)
    assert (options.tf32_convolutions, options.min_tf32_batch) == (True, least)
    last = after_a_miss(plan(tf32_plan.captured, options), exact)
    assert (last.tf32_convolutions, last.min_tf32_batch) == (False, 1)


@pytest.mark.parametrize("exact", [range(99), []], ids=["never TF32", "always TF32"])
def test_no_plan_is_wasted_where_the_batch_size_makes_no_difference(tf32_plan, exact):
    assert not after_a_miss(tf32_plan, exact).tf32_convolutions


@pytest.mark.parametrize(
    ("least", "faulty", "found_at"), [(3, "batch >= 3", 3), (2, "batch < 2", 1)]
)
def test_hard_values_reach_the_form_that_a_batch_of_two_does_not_select(
    pool, tmp_path, least, faulty, found_at
):
    shapes = {"inputs": "torch.randn(4, 32, 5, 5)", "parts": "nn.Conv2d(32, 16, 3)"}
    source = write(tmp_path / "convolving.py", module_source("return self.fc(x).relu()", **shapes))
    problem, options = import_file(source), {"tensor_cores": "always", "min_tf32_batch": least}
    made = stitch(tmp_path, problem.Model(), *problem.get_inputs(), options=options)
    value = "acc[i] + bias_vec[i]"
    edit(made.cuda, f"relu({value})", f"relu({faulty} && acc[i] > 65504 ? 65504 : {value})")
    result = job(pool, "verify", source, made.wrapper)
    assert result.correct is False
    assert f"scale 1e5, at batch size {found_at}" in result.findings[0].message
