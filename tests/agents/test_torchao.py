"""Models that torchao has quantised, whose weights are tensor subclasses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

import helpers
from helpers import assert_matches, kinds, planned
from quantising import with_fp8_activations
from stitch_agents import stitch, summary
from stitch_agents.planner.rules import _decoded_weights
from stitch_agents.verifier.interpreter import Interpreter
from stitch_compiler.errors import CaptureError
from stitch_compiler.ir.gemv import gemvs
from stitch_compiler.ir.graph import Compute
from stitch_runtime.errors import NotCompiledError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def quantised(config, module=None):
    module = (module or Block()).bfloat16().eval()
    ao.quantize_(module, config)
    return module


def example(*rows):
    return torch.randn(*rows or (2, 1), 64).bfloat16()


@pytest.mark.parametrize(
    "config",
    [
        ao.Int8WeightOnlyConfig(),
        ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        ao.Float8WeightOnlyConfig(),
    ],
)
def test_a_block_is_two_gemvs_that_read_the_codes(config):
    plan = planned(quantised(config), example())
    kernels = [node for node in plan.graph.nodes if isinstance(node, Compute) and gemvs(node.body)]
    assert kinds(plan) == ["kernel"] * 2 and len(kernels) == 2
    read = {value.name for kernel in kernels for value in kernel.reads}
    assert {"gate.weight.qdata", "up.weight.qdata", "down.weight.qdata"} <= read


@pytest.mark.parametrize(
    ("config", "roundings"),
    [
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), 0),
        (ao.Float8WeightOnlyConfig(), 0),
        (ao.Int8DynamicActivationIntxWeightConfig(), 2),
        (ao.Int8DynamicActivationInt8WeightConfig(), 1),
    ],
)
def test_torchaos_operators_run_in_float64(config, roundings):
    layer, x = quantised(config, nn.Sequential(nn.Linear(64, 32))), example(20)
    captured = planned(layer, x).captured
    exact = Interpreter(captured, layer, x.device, exact=True, keeps_casts=False, routing=None)
    truth, _ = exact.call({"input": x})
    assert truth.dtype == torch.float64 and len(captured.roundings) == roundings
    assert_matches(truth.to(x.dtype), layer(x))


def test_siblings_quantise_their_input_once():
    plan = planned(with_fp8_activations(Block().bfloat16(), ao.PerRow()), example(2, 40))
    assert len(plan.captured.roundings) == 2


def test_the_program_follows_the_weights(tmp_path, strict):
    config, x = ao.Int8WeightOnlyConfig(), example().to(DEVICE)
    original, model = helpers.stitch(tmp_path, quantised(config), x.cpu()).instances(DEVICE)

    def loaded(module, **how):
        module.load_state_dict(copy.deepcopy(other.state_dict()), **how)

    for change in (
        loaded,
        lambda module: loaded(module, assign=True),
        lambda module: module.up.weight.scale.data.mul_(2),
        lambda module: module.up.weight.qdata.neg_(),
        lambda module: setattr(module.down.weight, "scale", module.down.weight.scale * 3),
        lambda module: module.gate.to(DEVICE).weight.qdata.neg_(),
        lambda module: module.cpu().to(DEVICE).gate.weight.scale.neg_(),
    ):
        other, before = quantised(config).to(DEVICE), model(x)
        change(original), change(model)
        assert_matches(model(x), original(x))
        assert not torch.equal(model(x), before)

    model.up.weight.act_pre_scale = torch.full((64,), 2.0).to(x)
    with pytest.raises(NotCompiledError, match="does not compute what was stitched"):
        model(x)


def test_the_backend_tells_formats_of_one_shape_apart(served, tmp_path):
    x = example().to(DEVICE)
    for config in (ao.Int8WeightOnlyConfig(), ao.Float8WeightOnlyConfig()):
        eager = quantised(config, nn.Sequential(nn.Linear(64, 32))).to(DEVICE)
        model = stitch(copy.deepcopy(eager), out=tmp_path)
        assert_matches(model(x), eager(x))
        assert "1 of 1 calls ran in CUDA" in str(summary(model))
    assert len([*tmp_path.glob("*.cu")]) == 2


def test_a_format_that_cannot_be_traced_is_refused_by_name():
    from torchao.quantization.quantize_.workflows import Int4Tensor

    layer, terms = nn.Linear(128, 32, bias=False).bfloat16(), torch.ones(1, 32).bfloat16()
    packed = torch.zeros(32, 64, dtype=torch.int8)
    weight = Int4Tensor(
        packed, terms, terms, [1, 128], layer.weight.shape
    )  # needs the mslk package
    layer.weight = nn.Parameter(weight, requires_grad=False)
    with pytest.raises(CaptureError, match="weight format Int4Tensor is not supported"):
        planned(nn.Sequential(layer), torch.randn(2, 128).bfloat16())


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_older_quantisation_is_refused_by_name():
    packed = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))
    with pytest.raises(CaptureError, match=r"torch\.ao\.quantization is not supported: 0"):
        planned(packed, torch.randn(2, 8))


@pytest.mark.parametrize(("sms", "warnings"), [(132, 0), (None, 1)])
def test_a_weight_that_is_decoded_whole_gets_a_warning(sms, warnings):
    layer = quantised(ao.Int8WeightOnlyConfig(), nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)))
    assert (
        len(_decoded_weights(planned(layer, example(40), options={"hopper_sms": sms}))) == warnings
    )
