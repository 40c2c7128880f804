"""Writes new problems, each a chain of operators."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Template

from stitch_agents.jobs import JobError, Status
from stitch_agents.training.recipe import DataSettings

_CONSTANTS = (0.25, 0.5, 0.75, 1.5, 2.0, 2.5, 3.0, 4.0)


@dataclass(frozen=True)
class Piece:
    """Each keeps the shape of `x`, or shrinks its last axes, so any can follow any other."""

    family: str
    call: str
    """May name `{c}`, a constant; `{other}`, a further input; and `{layer}`."""
    layer: str = ""
    """May name `{last}` and `{channels}`, the sizes of those axes."""
    ranks: range = range(1, 9)
    halves: int = 0
    """How many of the last axes it halves."""


_ROWS, _IMAGES = range(2, 9), range(4, 5)
PIECES = {
    **{
        name: Piece("pointwise", f"torch.{name}(x)")
        for name in ("relu", "sigmoid", "tanh", "sin", "cos", "abs", "exp", "log", "sqrt", "erf")
    },
    **{
        name: Piece("pointwise", f"F.{name}(x)")
        for name in ("gelu", "silu", "mish", "softplus", "hardswish", "elu", "leaky_relu")
    },
    "scale": Piece("pointwise", "x * {c}"),
    "shift": Piece("pointwise", "x + {c}"),
    "clamp": Piece("pointwise", "x.clamp(-{c}, {c})"),
    "add": Piece("pointwise", "x + {other}"),
    "sub": Piece("pointwise", "x - {other}"),
    "mul": Piece("pointwise", "x * {other}"),
    "div": Piece("pointwise", "x / {other}"),
    "maximum": Piece("pointwise", "torch.maximum(x, {other})"),
    "softmax": Piece("reduction", "x.softmax(-1)", ranks=_ROWS),
    "log_softmax": Piece("reduction", "x.log_softmax(-1)", ranks=_ROWS),
    "cumsum": Piece("reduction", "x.cumsum(-1)", ranks=_ROWS),
    "centre": Piece("reduction", "x - x.mean(-1, keepdim=True)", ranks=_ROWS),
    "sum": Piece("reduction", "x.sum(-1, keepdim=True).expand_as(x)", ranks=_ROWS),
    "normalize": Piece("reduction", "F.normalize(x, dim=-1)", ranks=_ROWS),
    "layer_norm": Piece("norm", "{layer}(x)", "nn.LayerNorm({last})", _ROWS),
    "rms_norm": Piece("norm", "{layer}(x)", "nn.RMSNorm({last}, eps=1e-6)", _ROWS),
    "group_norm": Piece("norm", "{layer}(x)", "nn.GroupNorm(1, {channels})", range(3, 9)),
    "batch_norm": Piece("norm", "{layer}(x)", "nn.BatchNorm2d({channels})", _IMAGES),
    "linear": Piece("product", "{layer}(x)", "nn.Linear({last}, {last})", range(2, 4)),
    "residual": Piece("product", "x + {layer}(x)", "nn.Linear({last}, {last})", range(2, 4)),
    "conv": Piece("window", "{layer}(x)", "nn.Conv2d({channels}, {channels}, 3, 1, 1)", _IMAGES),
    "depthwise": Piece(
        "window",
        "{layer}(x)",
        "nn.Conv2d({channels}, {channels}, 3, 1, 1, groups={channels})",
        _IMAGES,
    ),
    "max_pool": Piece("window", "F.max_pool2d(x, 2)", ranks=_IMAGES, halves=2),
    "avg_pool": Piece("window", "F.avg_pool2d(x, 2)", ranks=_IMAGES, halves=2),
}


def _chosen(names: tuple[str, ...]) -> dict[str, Piece]:
    families = dict.fromkeys(piece.family for piece in PIECES.values())
    for name in (name for name in names if name not in PIECES and name not in families):
        message = f"data.operators has no {name!r}. It has: {', '.join([*families, *PIECES])}."
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message)
    return {n: p for n, p in PIECES.items() if not names or n in names or p.family in names}


def _compose(pieces: dict[str, Piece], settings: DataSettings, draw: random.Random) -> str | None:
    shape = list(draw.choice(settings.shapes))
    inputs, layers, calls, last = {"x": shape}, dict[str, str](), list[str](), ""
    for number in range(draw.randint(settings.shortest, settings.longest)):
        fitting: dict[str, list[str]] = {}
        for name, piece in pieces.items():
            is_large = not piece.halves or min(shape[-piece.halves :]) > 1
            if len(shape) in piece.ranks and is_large and name != last:
                fitting.setdefault(piece.family, []).append(name)
        if not fitting:
            return None
        piece = pieces[last := draw.choice(draw.choice([*fitting.values()]))]
        other, layer = "y" if len(inputs) == 1 else f"y{len(inputs)}", f"{last}{number + 1}"
        if "{other}" in piece.call:
            inputs[other] = shape
        if piece.layer:
            layers[layer] = piece.layer.format(last=shape[-1], channels=shape[1])
        constant = draw.choice(_CONSTANTS)
        calls.append(piece.call.format(c=constant, other=other, layer=f"self.{layer}"))
        shape = [size // (1 + (len(shape) - n <= piece.halves)) for n, size in enumerate(shape)]
    text = (Path(__file__).parent.parent / "templates/problem.py.jinja").read_text("utf-8")
    template: Template = Template(text, trim_blocks=True, keep_trailing_newline=True)
    return template.render(inputs=inputs, layers=layers, calls=calls)


def sources(settings: DataSettings, seed: int, tries: int) -> Iterator[str]:
    """Distinct texts, always the same for a seed. Some will be constant, unstable or alike."""
    pieces, draw, seen = _chosen(settings.operators), random.Random(seed), set[str]()
    for _ in range(tries):
        if (text := _compose(pieces, settings, draw)) and text not in seen:
            seen.add(text)
            yield text
