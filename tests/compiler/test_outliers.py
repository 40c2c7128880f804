"""No value erases its neighbours, although float16 operands share a scale: `gemm/underflow.cuh`.

Each result is held to a share of its own sum |a * b|, as PyTorch's is. A norm over all results
would hide the small ones behind those that the outlier reaches.
"""

import copy
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, edit, stitch

OUTLIERS = (1e4, 1e6, 1e8, 1.7e12, 1e20, -3e38)
FLOAT32, TF32 = 1e-5, 2e-3
ALWAYS = {"tensor_cores": "always"}


def assert_accurate(got, wanted, magnitude, tolerance, what):
    got, fits = got.cpu().double(), wanted.abs() < 3e38
    excess = ((got - wanted).abs() - tolerance * magnitude - 1e-37)[fits]
    assert fits.float().mean() > 0.5
    assert (excess <= 0).all(), f"{what}: {(~(excess <= 0)).sum()} results are off"


def with_outliers(x, weight):
    """Inputs and weights whose axis 1 is summed over."""
    first = (0,) * (x.ndim - 2)
    for value in OUTLIERS:
        a, b = x.clone(), weight.clone()
        a[(slice(None, None, 3), 2, *first)], b[::2, 2] = value, 0
        yield f"an input of {value:g} that some weights ignore", a, b
        a, b = x.clone(), weight.clone()
        a[:, -1], b[1, -1] = 0, value
        yield f"a weight of {value:g} whose input is zero", a, b
        a, b = x.clone(), weight.clone()
        a[:, 1] *= value / 8
        b[:, 1] /= value / 8
        yield f"inputs of {value:g} with weights as small", a, b
        a, b = x.clone(), weight.clone()
        a[:, 1] /= value
        b[:, 1] *= value
        yield f"weights of {value:g} with inputs as small", a, b
    a, b = x.clone(), weight.clone()
    a[:, 0], a[:, 1], b[:, 0], b[:, 1] = 1e30, 0, 0, 1e30
    yield "outliers on both sides that never meet", a * 1e-6, b
    for value in torch.logspace(5, 10, 6):  # where all values round the same way
        a, b = torch.full_like(x, 0.7), torch.full_like(weight, 0.9)
        a[:, 0], b[:, 0] = value, 0
        yield f"constants beside {value:g}", a, b
    spread = [
        t * 10 ** (24 * torch.rand_like(t) - 12) * (torch.rand_like(t) < 0.2) for t in (x, weight)
    ]
    yield "sparse values of all sizes", *spread


def check_layer(folder, device, layer, x, kernel, tolerance, after=lambda y: y, **options):
    module = Function(lambda m, x: after(m.layer(x)), layer=layer)
    generated = stitch(folder, module, x, **options)
    assert kernel in generated.cuda.read_text()
    _, drop_in = generated.instances(device)
    exact = copy.deepcopy(layer).double()
    for what, a, weight in with_outliers(x, layer.weight):
        drop_in.layer.weight.copy_(weight)
        exact.weight.copy_(weight)
        wanted = after(exact(a.double()))
        exact.weight.abs_()
        limit = max(tolerance, 2**-14) if "constants" in what else tolerance
        assert_accurate(drop_in(a.to(device)), wanted, after(exact(a.double().abs())), limit, what)


@pytest.mark.parametrize(
    ("shape", "precision", "kernel"),
    [
        ((70, 52, 40), "match", "SmallKGemm<MmaPrecision::split"),
        ((70, 200, 40), "match", " Gemm<MmaPrecision::split"),
        ((6, 2048, 24), "match", " Gemm<MmaPrecision::split"),  # with split-K
        ((70, 200, 40), "fast", " Gemm<MmaPrecision::float16"),
    ],
)
def test_gemm(tmp_path, device, strict, shape, precision, kernel):
    m, k, n = shape
    layer, tolerance = nn.Linear(k, n, bias=False), FLOAT32 if precision == "match" else TF32
    options = {"options": ALWAYS, "precision": precision}
    check_layer(tmp_path, device, layer, torch.randn(m, k), kernel, tolerance, **options)


@pytest.mark.parametrize(
    ("channels", "window", "pool", "kernel"),
    [
        (24, 1, 1, "SmallKGemm<MmaPrecision::float16"),
        (48, 3, 1, "DirectConv<"),
        (32, 3, 2, "DirectConv<"),
    ],
)
def test_convolution(tmp_path, device, strict, channels, window, pool, kernel):
    layer = nn.Conv2d(channels, 12, window, padding=window // 2, bias=False)
    x, options = torch.randn(2, channels, 6, 10), {**ALWAYS, "tf32_convolutions": True}
    after = (lambda y: F.max_pool2d(y, pool)) if pool > 1 else (lambda y: y)
    check_layer(tmp_path, device, layer, x, kernel, TF32, after, options=options)


def test_narrow_convolution(tmp_path, device, strict, always_direct):
    layer, x = nn.Conv2d(6, 12, 5, padding=2, bias=False), torch.randn(2, 6, 6, 10)
    kernel, options = "DirectConv<MmaPrecision::split", {"tf32_convolutions": False}
    check_layer(tmp_path, device, layer, x, kernel, FLOAT32, nn.MaxPool2d(2), options=options)


def attention_outliers(q, k, v, bias):
    for value in OUTLIERS:
        case = [t.clone() for t in (q, k, v, bias)]
        case[0][..., 3], case[1][..., 3] = value, 0
        yield f"a query feature of {value:g} that no key has", case
        yield f"a key feature of {value:g} that no query has", [case[1].clone(), case[0], v, bias]
        case = [t.clone() for t in (q, k, v, bias)]
        case[2][:, -5:], case[3][:, -5:] = value, -math.inf
        yield f"padding of {value:g} under a mask", case
    for value in OUTLIERS[:-1]:
        for others in (v, v * 0):
            case = [t.clone() for t in (q, k, others, bias)]
            case[2][:, 7, ::2], case[3][:, 7] = value, -math.log(value)
            yield f"a value of {value:g} with a weight as small", case


@pytest.mark.parametrize("weights", ["softmax", "scores"])
def test_attention(tmp_path, device, strict, weights):
    def weigh(scores, bias):
        return (scores + bias).softmax(-1) if weights == "softmax" else scores * bias.exp()

    def function(_, q, k, v, bias):
        return weigh(q @ k.mT * 0.25, bias) @ v

    inputs = *torch.randn(2, 1, 138, 24), torch.randn(1, 138, 20), torch.zeros(138, 138)
    generated = stitch(tmp_path, Function(function), *inputs, options=ALWAYS)
    assert f"Weights::{weights}" in generated.cuda.read_text()
    _, drop_in = generated.instances(device)
    for what, case in attention_outliers(*inputs):
        q, k, v, bias = (t.double() for t in case)
        sizes = q @ k.mT if weights == "softmax" else q.abs() @ k.abs().mT
        got = drop_in(*(t.to(device) for t in case))
        magnitude = weigh(sizes * 0.25, bias) @ v.abs()
        assert_accurate(got, function(None, q, k, v, bias), magnitude, 2 * FLOAT32, what)


def test_a_recurrent_layer_ignores_a_timestamp(tmp_path, device, strict):
    module = Function(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(32, 16, batch_first=True))
    module.lstm.weight_ih_l0[:, 0] = 0
    x = torch.randn(2, 9, 32)
    generated = stitch(tmp_path, module, x, options=ALWAYS)
    assert "MmaPrecision::split" in generated.cuda.read_text()
    wanted = module(x)
    x[..., 0] = 1.7e12
    torch.testing.assert_close(generated.instances(device)[1](x.to(device)).cpu(), wanted)


def test_ordinary_tails_are_not_recomputed(tmp_path, device, strict):
    def function(m, x, image):
        attended = F.scaled_dot_product_attention(x * 4, x.flip(1) * 2, x, is_causal=True)
        return m.fc(F.gelu(x * 4)), attended, m.conv(F.silu(image * 10))

    module = Function(function, fc=nn.Linear(64, 48), conv=nn.Conv2d(32, 16, 3, padding=1))
    module.fc.weight[:, ::7] *= 1e-20  # as weight decay leaves those of dead features
    module.fc.weight[5] = 0
    x, image = torch.randn(1, 128, 64), torch.randn(1, 32, 8, 8)
    x[:, -9:] = 0
    generated = stitch(tmp_path, module, x, image, options={**ALWAYS, "tf32_convolutions": True})
    edit(next(tmp_path.glob("*/gemm/underflow.cuh")), "= exact[i];", "= NAN;")
    edit(next(tmp_path.glob("*/attention/attention.cuh")), "return results;", "return {{NAN}};")
    _, drop_in = generated.instances(device)
    assert not any(y.isnan().any() for y in drop_in(x.to(device), image.to(device)))
    x[0, 100, 0] = image[0, 0, 0, 0] = 1e20
    assert all(y.isnan().any() for y in drop_in(x.to(device), image.to(device)))


def test_zeros_under_a_mask_are_recomputed_only_once(tmp_path, device, strict):
    a, b = (torch.rand(2, 288, 288) + 0.5).tril()
    a[20, 3] = 1e-9
    generated = stitch(tmp_path, Function(lambda _, a, b: a @ b), a, b, options=ALWAYS)
    width = int(re.findall(r"BLOCK_N = (\d+)", generated.cuda.read_text())[0])
    edit(next(tmp_path.glob("*/gemm/underflow.cuh")), "= exact[i];", "= NAN;")
    recomputed = generated.instances(device)[1](a.to(device), b.to(device)).isnan().sum()
    assert 0 < recomputed <= 8 * -(-288 // width), "one block of 8 columns in each tile"


@pytest.mark.parametrize("precision", ["match", "fast"])
def test_sparse_weights_keep_what_underflows(tmp_path, device, strict, precision):
    layer, x = nn.Linear(300, 64, bias=False), torch.zeros(32, 300)
    options = {"options": ALWAYS, "precision": precision}
    _, drop_in = stitch(tmp_path, layer, x, **options).instances(device)
    x[:, 0], tolerance = 1, FLOAT32 if precision == "match" else TF32
    for row, k, column in ((0, 1, 13), (9, 299, 63), (23, 70, 24), (31, 130, 42)):
        a, weight = x.clone(), torch.zeros(64, 300)
        a[row, k], weight[:, 2], weight[column, k] = 1e-13, 1, 1
        drop_in.weight.copy_(weight)
        wanted = a.double() @ weight.double().T
        assert_accurate(drop_in(a.to(device)), wanted, wanted, tolerance, f"row {row}")
