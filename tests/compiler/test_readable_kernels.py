"""Generated kernels say what they are: their names, formulas, constants and locals."""

import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from helpers import Function, planned
from stitch_compiler.emit.cpp import wrap
from stitch_compiler.emit.cuda import cuda_text
from stitch_runtime.source.definitions import masked

SNAPSHOT = Path(__file__).with_name("snapshots") / "llama_cuda.cu"
SNAPSHOT_TRANSFORMERS = "5.27.1"
X = torch.randn(2, 12, 32)


def text_of(function, *inputs, options=None, **parts):
    made = planned(Function(function, **parts), *inputs, options=options)
    return cuda_text(made, "case_cuda.py", ("case.py", "Case"))


def signatures(text):
    """Each kernel, with the names of its tensors."""
    found = re.findall(r"__global__ void (\w+)_kernel\(([^)]*)\)", text)
    return [
        f"{name}({', '.join(re.findall(r'__restrict__ ([a-z_0-9]+)', p))})" for name, p in found
    ]


class Snake(nn.Module):
    def forward(self, x):
        return x + torch.sin(x * 3) ** 2 / 3


def soft_cap(x):
    return torch.tanh(x / 30) * 30


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def layers():
    return {
        "gain": torch.ones(32),
        "cos": torch.ones(12, 32),
        "sin": torch.ones(12, 32),
        "gate": nn.Linear(32, 8),
        "up": nn.Linear(32, 8),
        "norm": nn.LayerNorm(32),
        "act": Snake(),
    }


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        (
            lambda m, x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt() * m.gain,
            "rms_norm(out, x, gain)",
        ),
        (lambda m, x: m.norm(x), "layer_norm(out, x, weight, bias)"),
        (lambda m, x: F.silu(m.gate(x)) * m.up(x), "swiglu(out, gate, up)"),
        (lambda m, x: F.silu(x) * m.gain, "silu(out, x, gain)"),
        (lambda m, x: rotated(x, m.cos, m.sin), "rope(out, x, cos, sin)"),
        (lambda m, x: m.act(x), "snake(out, x)"),
        (lambda m, x: soft_cap(x), "soft_cap(out, x)"),
        (lambda m, x: x * 2 + 1, "mul_add(out, x)"),
    ],
)
def test_kernels_and_parameters_are_named_for_what_they_are(function, signature):
    assert signatures(text_of(function, X, **layers())) == [signature]


def test_a_shared_kernel_takes_no_name_that_suits_only_one_of_its_steps():
    def function(m, x):
        return (m.a(x) * m.b(x)).sum(), (m.c(x) * m.d(x)).sum()

    text = text_of(function, X, **{name: nn.Linear(32, 8) for name in "abcd"})
    assert signatures(text) == ["sum(out, x, y)"]


def test_a_kernel_opens_with_its_formula_and_shapes():
    assert (
        "// mean = mean_c(x[b, t, c])\n"
        "// variance = mean_c((x[b, t, c] - mean)^2)\n"
        "// rstd = rsqrt(variance + 1e-05)\n"
        "// out[b, t, c] = (x[b, t, c] - mean) * rstd * weight[c] + bias[c]\n"
        "//   out, x: [batch, T, C]   weight, bias: [C]\n"
        "struct layer_norm_config {"
    ) in text_of(lambda m, x: m.norm(x), X, **layers())


def test_offsets_are_sums_over_axes_with_named_sizes():
    conv, options = nn.Conv2d(16, 24, 3, padding=1), {"tensor_cores": "always"}
    text = text_of(lambda m, x: m.conv(x), torch.randn(2, 16, 10, 14), options=options, conv=conv)
    assert "in_range(h_padded - 1, H) && in_range(w_padded - 1, W)" in text
    assert "weight[n * C_IN * R * S + k4 % 4 * 4 * R * S + i * R * S + k4 / 4]" in text


def test_names_keep_their_values_where_sizes_coincide_or_strides_overlap(check):
    def function(m, x):
        windows = m.block(x).unfold(2, 3, 2).unfold(1, 5, 1)
        padded = F.pad(x, (2, 2, 1, 0))
        return windows.exp(), windows.sum(1), padded.flip(1) * 2, m.tile(x).mT[:, 3:] + m.rows

    parts = {"block": nn.Linear(12, 15), "tile": nn.Linear(12, 12), "rows": torch.randn(12)}
    check(function, torch.randn(3, 12, 12), **parts)


def test_sizes_that_multiply_past_32_bits_are_widened():
    text = text_of(lambda m, x: (x, m.w[:, None] * m.w), X, w=torch.ones(1 << 16))
    assert "thread >= int64_t(B) * C / VEC" in text


def test_a_long_statement_breaks_outside_brackets():
    assert wrap("total = first(a + b) + second(c + d) + third(e + f);", "  ", width=44) == [
        "  total = first(a + b) + second(c + d) +",
        "      third(e + f);",
    ]


@pytest.fixture(scope="module")
def llama():
    """Four layers in the proportions of a 135M decoder."""
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    with torch.no_grad():
        made = planned(transformers.LlamaModel(config).bfloat16(), torch.randint(8192, (4, 256)))
    text = cuda_text(made, "llama_cuda.py", ("modeling_llama.py", "LlamaModel"))
    return re.sub(r"stitch_[0-9a-f]{8}/", "stitch_VERSION/", text)


@pytest.mark.xdist_group("llama")
def test_a_llama_is_short_and_plain(llama):
    assert llama.count("\n") < 600
    assert max(map(len, llama.split("\n"))) <= 100
    kernels = set(signatures(llama))
    assert {"rms_norm(out, x, weight)", "swiglu(out, gate_proj, up_proj)"} <= kernels
    assert "rope_pack_keys(out, k, cos_table, sin_table)" in kernels
    idle = r"[*+] 0\b(?!\.)|\* 1\.0f|\btrue &|\bbool\(bool|\bint64_t\(\d+\)|\bfloat\(bfloat16\("
    assert re.findall(idle, masked(llama)) == []


@pytest.mark.xdist_group("llama")
def test_the_llama_snapshot(llama):
    """Read the difference, and then run with UPDATE_SNAPSHOTS=1 to accept it."""
    if transformers.__version__ != SNAPSHOT_TRANSFORMERS:
        pytest.skip(f"the snapshot quotes lines of transformers {SNAPSHOT_TRANSFORMERS}")
    if os.environ.get("UPDATE_SNAPSHOTS"):
        SNAPSHOT.write_text(llama)
    assert llama == SNAPSHOT.read_text()
