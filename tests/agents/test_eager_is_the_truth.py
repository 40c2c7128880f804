"""A capture that differs from the module is refused, and never passes for PyTorch's own error."""

import pytest

from helpers import codes, job, module_source, write
from stitch_agents.jobs import Status

TRACED = "type(x) is not torch.Tensor"
BFLOAT16 = {"inputs": "torch.randn(4, 32).bfloat16()", "parts": "nn.Linear(32, 32).bfloat16()"}


@pytest.fixture
def run(pool, tmp_path):
    def stitch(body, precision=None, **shape):
        source = write(tmp_path / "model.py", module_source(body, **shape))
        return job(pool, "run", source, precision=precision)

    return stitch


def test_a_capture_that_differs_is_refused(run, tmp_path):
    result = run(f"return x.tanh() * (1 if {TRACED} else 1.001)")
    assert (result.status, codes(result)[0]) == (Status.BAD_INPUT, "cannot-capture")
    assert "differs from eager PyTorch" in result.findings[0].message
    assert not (tmp_path / "model_cuda.py").exists()


def test_a_capture_that_differs_only_on_large_inputs_is_refused(run):
    result = run(f"return x.clamp(max=1e3 if {TRACED} else 1e30) * 2")
    assert codes(result)[0] == "cannot-capture" and "scale 1e5" in result.findings[0].message


@pytest.mark.parametrize(
    ("factor", "shape", "options"),
    [(1.05, {}, {}), (1.5, {}, {}), (1.03, BFLOAT16, {}), (1.03, {}, {"precision": "fast"})],
    ids=["within a tenth", "far", "bfloat16", "fast"],
)
def test_a_candidate_is_judged_by_eager_and_not_by_the_capture(verify, factor, shape, options):
    original = f"return self.fc(x) * (1 if {TRACED} else {factor})"
    assert verify(original, "return self.fc(x)", options, **shape).correct is False
    assert verify(original, f"return self.fc(x) * {factor}", options, **shape).correct


def test_other_kernels_in_eager_are_no_mismatch(run):
    layer = "nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)"
    result = run("return self.fc(x)", inputs="torch.randn(2, 5, 16)", parts=layer)
    assert result.correct, result.findings


def test_a_cast_that_is_the_point_of_the_module_is_kept(verify):
    residual = "high = x.bfloat16().float(); return high, x - high"
    result = verify(residual)
    assert (result.correct, result.bound) == (True, 1e-4)
    assert verify(residual, "return x.clone(), x * 0").correct is False


def test_an_example_that_cannot_be_judged_is_named(verify):
    chaotic = "return (x * 1.1).sin() * (x.abs() < 1e3) + (x * 1.1).cos() * (x.abs() > 1e8)"
    result = verify(chaotic, inputs="torch.rand(4, 32) * 1e9 + 1e9")
    (warning,) = [finding for finding in result.findings if finding.code == "example-left-out"]
    assert result.correct and "unstable" in warning.message


def test_an_unstable_output_leaves_the_others_to_be_judged(verify):
    chaotic = "(x * 1.1 * (1 + 1e9 * (x.abs() > 1e4))).sin()"
    original = f"return x * 2, {chaotic}"
    assert verify(original).correct
    result = verify(original, f"return x.where((x - 6e4).abs() > 3e4, 0) * 2, {chaotic}")
    assert result.correct is False and "scale 1e5" in result.findings[0].message


def test_a_float64_copy_that_computes_something_else_is_not_the_truth(verify):
    uncapturable = "x = x + 0 * x.isnan().any().item(); return self.fc(x) * "
    original = uncapturable + "(1 + 4e5 * torch.finfo(x.dtype).eps)"
    assert verify(original, "return self.fc(x)").correct is False
    assert verify(original, "return self.fc(x) * 1.0476837").correct


def test_a_result_that_stitch_cannot_compare_is_not_the_modules_fault(verify):
    result = verify("return self.fc(x), object()")
    assert (result.status, codes(result)) == (Status.UNDECIDED, ["cannot-judge"])
    assert "output[1]" in result.findings[0].message


def test_one_long_fused_step_does_not_make_up_for_a_loose_tolerance(run):
    chain = "for _ in range(30): x = x * 1.03 + x.sin() * 0.01\n        return x"
    result = run(chain, inputs="torch.randn(4, 64).bfloat16()")
    assert (result.correct, codes(result)[0]) == (None, "loose-bound")
    assert result.steps_checked


def test_a_module_that_needs_gradients_is_stitchs_limit_and_a_broken_one_is_not(verify):
    slope = "x = x.requires_grad_(); return torch.autograd.grad(self.fc(x).sum(), x)[0]"
    result = verify(slope)
    assert codes(result) == ["cannot-judge"] and "without gradients" in result.findings[0].message
    assert codes(verify("return self.fc(x[:, :3])")) == ["bad-module"]


@pytest.mark.gpu
def test_steps_are_checked_however_much_they_write_together(run):
    layers = "nn.Sequential(*(nn.Linear(64, 64) for _ in range(10)))"  # 5 GB in float64
    result = run("return self.fc(x)", inputs="torch.randn(1, 1 << 20, 64)", parts=layers)
    assert result.correct and result.steps_checked >= 10, result.findings


def test_a_kernel_that_pytorch_gets_wrong_on_misaligned_inputs_is_no_mismatch(verify):
    misaligned = f"not ({TRACED}) and x.itemsize < 8 and x.storage_offset()"
    result = verify(f"return self.fc(x) * (-1 if {misaligned} else 1)", "return self.fc(x)")
    assert result.correct, result.findings
    in_any_type = misaligned.replace("< 8", "< 9")
    result = verify(f"return self.fc(x) * (-1 if {in_any_type} else 1)", "return self.fc(x)")
    assert result.correct is False and "misaligned" in result.findings[0].message


def test_a_root_of_a_rounding_error_where_the_truth_is_zero_is_no_fault(run):
    body = "x = nn.functional.normalize(x); return (2 - 2 * x @ x.T).clamp(min=0).sqrt()"
    assert run(body, inputs="torch.randn(16, 32)").correct


def test_an_argument_that_becomes_state_is_not_written_over(run):
    body = "old, self.fc.running_mean = self.fc.running_mean, x; return x - old"
    assert run(body, inputs="torch.randn(32)", parts="nn.BatchNorm1d(32)").correct
