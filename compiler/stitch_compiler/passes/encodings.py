"""Takes the expression for an element of a matrix apart, into codes, scales and zero points."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element
from stitch_compiler.ir.expr import Const, Expr, Load, Op, apply
from stitch_compiler.ir.graph import Compute, Node, Value, contiguous, loop, variables
from stitch_compiler.ir.index import ZERO, Index, flatten, product, unflatten
from stitch_compiler.ir.quantised import EIGHT_BITS, Encoding, Strided
from stitch_compiler.passes.codes import ROUNDINGS, find_codes

GROUPS = (256, 128, 64, 32, 16)


class _Affine(NamedTuple):
    """(code - zero_point) * scale + offset."""

    code: Expr
    zero_point: Expr | None = None
    scale: Expr | None = None
    offset: Expr | None = None


def _affine(node: Expr, codes: Value) -> _Affine | None:
    def has_codes(part: Expr) -> bool:
        return any(load.value is codes for load in expr.loads(part))

    if not isinstance(node, Op):
        return _Affine(node)
    if node.name in ROUNDINGS or (node.name == "cast" and node.dtype.is_floating_point):
        return _affine(node.args[0], codes)
    if node.name not in ("add", "sub", "mul", "div"):
        return _Affine(node)
    own, other = node.args[::-1] if has_codes(node.args[1]) else node.args
    if has_codes(other) or (node.name in ("sub", "div") and own is not node.args[0]):
        return None
    inner = _affine(own, codes)
    if inner is None or inner.offset:
        return None
    if node.name in ("mul", "div"):
        factor = other if node.name == "mul" else 1 / other
        scaled = inner._replace(scale=inner.scale * factor if inner.scale else factor)
        return scaled if node.dtype == torch.float32 else None
    if isinstance(other, Const) and not (inner.scale or inner.zero_point):
        return _Affine(node)
    if node.dtype.itemsize == 1 or (inner.zero_point and not inner.scale):  # the former may wrap
        return None
    negated = apply("neg", other.to(torch.float32))
    if inner.scale:
        return inner._replace(offset=other if node.name == "add" else negated)
    return inner._replace(zero_point=other if node.name == "sub" else negated)


def _unconverted(term: Expr) -> Expr:
    """Without the conversions around it that change no value."""
    match term:
        case Op("cast", (inner,), dtype) if inner.dtype in EIGHT_BITS and dtype.itemsize > 1:
            return _unconverted(inner)
        case Op(name, (inner,)) if name in ROUNDINGS:
            bare = _unconverted(inner)
            stored = bare.value.dtype if isinstance(bare, Load) else bare.dtype
            return bare if stored in (*EIGHT_BITS, ROUNDINGS[name]) else term
    return term


def _strided(term: Expr, loops: Sequence[Index]) -> Strided | None:
    if not isinstance(term, Load) or term.picks:
        return None
    if term.value.order is None:
        term.value.order = contiguous(term.value.rank)
    offset = term.value.offset(term.at)
    steps = [offset.step(*variables([index])) if index.variables else ZERO for index in loops]
    strides = tuple(step for step in steps if step is not None and step.constant is not None)
    first = expr.substitute(term, dict.fromkeys(term.variables, ZERO))
    assert isinstance(first, Load)
    return Strided(first, strides) if len(strides) == len(loops) else None


def _stored(
    term: Expr, loops: Sequence[Index], name: str, made: list[Node]
) -> tuple[Expr, Strided]:
    """Where it lies, or else in a tensor of its own."""
    term = _unconverted(term)
    if found := _strided(term, loops):
        return term, found
    rounded = ROUNDINGS.get(getattr(term, "name", ""))
    dtype = rounded or (term.dtype if term.dtype in EIGHT_BITS else torch.float32)
    at = tuple(index if index.variables <= term.variables else ZERO for index in loops)
    shape = tuple(product(var.extent for var in index.variables) for index in at)
    out = Value(name, shape, dtype, order=contiguous(len(shape)))
    made.append(Compute(out, at, term.to(dtype), ()))
    return _stored(out[at], loops, name, made)


def _grouped(terms: Sequence[Expr], k: Index, length: int) -> tuple[int, Index, list[Expr]] | None:
    """The largest group within which the terms stay the same, its loop, and they by that loop."""
    for size in (size for size in (length, *GROUPS) if length % size == 0):
        group, within = loop("g", length // size), loop("k", size)
        split = dict.fromkeys(k.variables, group * size + within)
        own = [expr.substitute(term, split) for term in terms]
        if all(term.variables.isdisjoint(within.variables) for term in own):
            return size, group, own
    return None


def find_encoding(
    of: Value, element: Element, codes: Value, made: list[Node]
) -> tuple[Encoding, Element] | None:
    """With the elements in its terms. `made` gets the nodes for those that lay nowhere as such."""
    rows, length = product(of.shape[:-1]), of.shape[-1]
    n, k = loop("n", rows), loop("k", length)
    parts = _affine(element([*unflatten(n, of.shape[:-1]), k]), codes)
    if not (parts and length.constant) or (parts.zero_point and (parts.offset or not parts.scale)):
        return None
    terms = [term for term in (parts.scale, parts.zero_point or parts.offset) if term]
    grouped, layout = (
        _grouped(terms, k, length.constant),
        find_codes(parts.code, n, k, rows, length),
    )
    if not (grouped and layout):
        return None
    size, group, terms = grouped
    hints = ("scales", "offsets" if parts.offset else "zero_points")
    names = (f"{of.name.partition(':')[0]}:{hint}" for hint in hints)
    stored = [_stored(t, (n, group), name, made) for t, name in zip(terms, names, strict=False)]

    body, numbers = parts.code.to(torch.float32), [t.to(torch.float32) for t, _ in stored]
    if parts.zero_point:
        body -= numbers[1]
    if parts.scale:
        body *= numbers[0]
    if parts.offset:
        body += numbers[1]

    def decoded(at: Sequence[Index]) -> Expr:
        pairs = ((n, flatten(at[:-1], of.shape[:-1])), (k, at[-1]), (group, at[-1] // size))
        return expr.substitute(body, {var: new for old, new in pairs for var in old.variables})

    return Encoding(layout, size, tuple(place for _, place in stored), bool(parts.offset)), decoded
