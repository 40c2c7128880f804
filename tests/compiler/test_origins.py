"""Which line, function and modules each operator is said to come from."""

import functools
import linecache
from pathlib import Path

import torch
import transformers
from torch import nn

from helpers import stitch
from stitch_compiler.frontends.capture import capture
from stitch_compiler.frontends.export import Call


def origins(module, *args):
    captured = capture(module.eval(), Call.of(module, args, {}))
    return [origin for origin in captured.origins.values() if not origin.moves_only]


def text(file, line):
    return linecache.getline(file, line).strip()


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def squares(parts):
    return [part.square() for part in parts]


class Helped(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(4)
        self.norm.forward = passing_on(self.norm.forward)

    @passing_on
    def forward(self, x):
        y = self.norm(x)
        return squares([y])


def test_an_operator_cites_a_helper_but_neither_a_decorator_nor_torch():
    norm, square = origins(Helped(), torch.randn(3, 4))
    assert (norm.operator, text(norm.file, norm.line)) == ("rms_norm", "y = self.norm(x)")
    assert [(scope.path, scope.kind) for scope in norm.scopes] == [
        ("", "Helped"),
        ("norm", "RMSNorm"),
    ]
    assert (square.function, square.caller) == ("squares", None)
    assert "part.square()" in text(square.file, square.line)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
        self.net = transformers.LlamaModel(config)

    def forward(self, tokens):
        return self.net(tokens, use_cache=False).last_hidden_state


def test_under_a_wrapper_operators_cite_the_library_and_remember_the_users_line(tmp_path):
    made = stitch(tmp_path, Wrapper(), torch.randint(8, (2, 4)))
    found = [origin for origin in made.plan.captured.origins.values() if not origin.moves_only]
    rotary = [origin for origin in found if origin.function == "apply_rotary_pos_emb"]
    assert {Path(origin.file).name for origin in rotary} == {"modeling_llama.py"}
    assert {origin.scopes[-1].path for origin in rotary} == {"net.layers.0.self_attn"}
    assert "q * cos" in text(rotary[0].file, rotary[0].line)
    assert {text(*origin.place) for origin in found} == {
        "return self.net(tokens, use_cache=False).last_hidden_state"
    }
    library = str(Path(transformers.__file__).parent)
    assert library not in made.cuda.read_text() + made.wrapper.read_text()
