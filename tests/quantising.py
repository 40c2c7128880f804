"""Quantised layers as users write them in plain PyTorch, and a helper for torchao's."""

import torch
import torch.nn.functional as F
from torch import nn

from stitch_compiler.frontends.quantised import FORMULAS

FP8 = torch.float8_e4m3fn


class Layer(nn.Module):
    """`function(self, x)`, with these buffers."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.function(self, x)


def scales(*shape, dtype=torch.bfloat16, size=0.01):
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def integers(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def int8_rows(n, k, dtype=torch.bfloat16):
    def forward(m, x):
        return F.linear(x, m.codes.to(x.dtype)) * m.scale

    return Layer(forward, codes=integers(n, k), scale=scales(n, dtype=dtype, size=1e-3))


def int8_groups(n, k, dtype=torch.bfloat16):
    """Unsigned, with zero points, and float32 scales that are repeated along each group."""

    def forward(m, x):
        zero, scale = (each.repeat_interleave(32, 1) for each in (m.zero, m.scale))
        return x @ ((m.codes.float() - zero) * scale).to(x.dtype).T

    codes, zero = integers(n, k, dtype=torch.uint8), integers(n, k // 32, dtype=torch.uint8)
    return Layer(forward, codes=codes, zero=zero, scale=scales(n, k // 32, dtype=torch.float32) / 9)


def _grouped(m, x, codes):
    return F.linear(x, (codes.view(*m.scale.shape[:2], -1).to(x.dtype) * m.scale).flatten(1))


def int4_low_first(n, k, dtype=torch.bfloat16):
    def forward(m, x):
        return _grouped(m, x, torch.stack([m.codes & 15, m.codes >> 4], -1).to(torch.int8) - 8)

    codes = integers(n, k // 2, dtype=torch.uint8)
    return Layer(forward, codes=codes, scale=scales(n, k // 128, 1, dtype=dtype))


def int4_signed(n, k, dtype=torch.bfloat16):
    """In two's complement, with the high nibble first."""

    def forward(m, x):
        return _grouped(m, x, torch.stack([m.codes >> 4, m.codes << 4 >> 4], -1))

    return Layer(forward, codes=integers(n, k // 2), scale=scales(n, k // 64, 1, dtype=dtype))


def int4_words(n, k, dtype=torch.bfloat16):
    """Eight codes in each int32, with a minimum for each group."""

    def forward(m, x):
        codes = m.codes[..., None] >> torch.arange(0, 32, 4, device=x.device) & 15
        return F.linear(x, (codes.view(n, -1, 32).to(x.dtype) * m.scale + m.least).view(n, k))

    scale, codes = scales(n, k // 32, 1, dtype=dtype), integers(n, k // 8, dtype=torch.int32)
    return Layer(forward, codes=codes, scale=scale, least=-8 * scales(n, k // 32, 1, dtype=dtype))


def int4_tiled(n, k, dtype=torch.bfloat16):
    """As torchao packs them. PyTorch has this operator only on a GPU."""
    operator = torch.ops.aten._weight_int4pack_mm.default

    def forward(m, x):
        is_real = x.is_cpu and type(x) is torch.Tensor
        multiply = FORMULAS[operator] if is_real else operator
        y = multiply(x.flatten(0, -2).contiguous(), m.codes, 64, m.terms)
        return y.unflatten(0, x.shape[:-1])

    codes = integers(n // 8, k // 128, 32, 4, dtype=torch.int32)
    return Layer(forward, codes=codes, terms=scales(k // 64, n, 2, dtype=dtype))


def fp8_rows(n, k, dtype=torch.bfloat16, kind=FP8):
    def forward(m, x):
        return F.linear(x, (m.codes.float() * m.scale).to(x.dtype))

    codes = (torch.randn(n, k) * 50).to(kind)
    return Layer(forward, codes=codes, scale=scales(n, 1, dtype=torch.float32, size=1e-3))


def fp8_e5m2(n, k, dtype=torch.bfloat16):
    return fp8_rows(n, k, dtype, torch.float8_e5m2)


def fp8_dynamic(n, k, dtype=torch.bfloat16, by_row=True, is_fast=True):
    """Activations are quantised in each call."""

    def forward(m, x):
        rows = x.flatten(0, -2)
        scale = (rows.abs().amax(1, keepdim=True) if by_row else rows.abs().amax()).float() / 448
        codes = (rows.float() / scale).clamp(-448, 448).to(FP8)
        y = torch._scaled_mm(
            codes, m.codes.T, scale, m.scale, out_dtype=x.dtype, use_fast_accum=is_fast
        )
        return y.unflatten(0, x.shape[:-1])

    scale = scales(*(1, n) * by_row, dtype=torch.float32, size=k**-0.5 / 50)
    return Layer(forward, codes=(torch.randn(n, k) * 50).to(FP8), scale=scale)


def with_fp8_activations(model, granularity):
    """What `Float8DynamicActivationFloat8WeightConfig` does, which refuses to without a GPU."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import Float8Tensor, QuantizeTensorToFloat8Kwargs

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            weight = Float8Tensor.from_hp(
                layer.weight.detach(),
                granularity=granularity,
                mm_config=Float8MMConfig(use_fast_accum=True),
                act_quant_kwargs=QuantizeTensorToFloat8Kwargs(FP8, granularity),
            )
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return model
