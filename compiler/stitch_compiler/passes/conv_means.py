"""Averages a convolution's input instead of its result, where only the mean of that is used.

The mean over all pixels of the result is, for each tap of the filter, its weight times the mean of
the inputs that it meets. That leaves one pass over the input, and the products of one pixel.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, fold, put
from stitch_compiler.ir.expr import Expr, Load, Op, constant, guard, where, within
from stitch_compiler.ir.graph import (
    Compute,
    Conv,
    Graph,
    Node,
    Origin,
    PixelSum,
    TransposedConv,
    Value,
    loop,
)
from stitch_compiler.ir.index import ONE, Index, IndexLike, product
from stitch_compiler.passes.cleanup import remove_dead
from stitch_compiler.scheduling.nest import ENOUGH_THREADS

MIN_FILTERS = 8
"""In a group. With fewer, a convolution costs little more than its taps' sums."""
MIN_PIXELS, MIN_PIXELS_IF_LARGE, MAX_SMALL = 64, 512, 2e7
"""One pixel, off the tensor cores, is as slow as 100 on them once it has so many products."""
MAX_LENGTH = 1 << 16
"""Of an axis, which one block adds up."""
_YES, _NO = constant(True, torch.bool), constant(False, torch.bool)


def _is_affine(part: Expr, x: Load, pixels: frozenset[object]) -> bool:
    """Whether it is a * x + b, with the same a and b at every pixel."""
    if part is x or not isinstance(part, Op):
        return part is x
    varying = [arg for arg in part.args if not pixels.isdisjoint(arg.variables)]
    is_scaling = part.name == "mul" or (part.name == "div" and varying == [part.args[0]])
    is_linear = part.name in ("add", "sub", "neg") or (is_scaling and len(varying) == 1)
    return is_linear and all(_is_affine(arg, x, pixels) for arg in varying)


def _affine_operand(node: Compute) -> Value | None:
    pixels = frozenset[object]().union(*(index.variables for index in node.at[2:]))
    loaded = [load.value for load in expr.loads(node.body)]
    alike = (v for v in loaded if v.shape == node.out.shape and loaded.count(v) == 1)
    found = (value for value in alike if _is_affine(node.body, value[node.at], pixels))
    return None if node.scan or node.is_store else next(found, None)


class _Rewrite:
    """The nodes that give the mean of each channel of `image`, which `call` makes."""

    def __init__(self, call: Conv | TransposedConv, image: Value, origins: Sequence[Origin]):
        self._call, self._image, self._origins = call, image, tuple(origins)
        self.nodes: list[Node] = []

    def _compute(
        self, hint: str, shape: Sequence[IndexLike], dtype: torch.dtype, element: Element
    ) -> Value:
        out = Value(f"{self._origins[0].name}:{hint}", tuple(map(Index.of, shape)), dtype)
        self.nodes.append(Compute.define(out, element, self._origins))
        return out

    def _meets(self, dim: int, place: Index, tap: Index) -> list[Index]:
        """The tests of whether the input at this place, times this tap, is part of some result."""
        call, size = self._call, self._image.shape[dim]
        step, shift = call.stride[dim - 2], tap * call.dilation[dim - 2] - call.padding[dim - 2]
        if isinstance(call, TransposedConv):
            return within(place * step + shift, size)
        return [*within(place - shift, size * step), -((place - shift) % step)]

    def _tap_means(self, source: Value, dim: int) -> Value:
        """With taps in place of pixels along one axis."""
        is_last, shape = dim == source.rank - 1, put(source.shape, dim, self._call.b.shape[dim])
        is_window = not is_last and product(shape).example >= 2 * ENOUGH_THREADS

        def element(at: Sequence[Index]) -> Expr:
            place = loop("r", source.shape[dim])
            # A guard around the load itself would keep the taps from sharing it.
            meets = guard(self._meets(dim, place, at[dim]), _YES, _NO)
            term = where(meets, source[put(at, dim, place)], 0)
            total = fold("sum", [place], term, window=is_window)
            return total / expr.number(self._image.shape[dim]).to(total.dtype)

        return self._compute("tap_means" if is_last else "partial", shape, torch.float32, element)

    def _filters(self) -> Value:
        """As an ordinary convolution lists them."""
        weight, filters = self._call.b, self._image.shape[1]
        if isinstance(self._call, Conv):
            return weight
        own = weight.shape[1]
        channels = weight.shape[0] // (filters // own)

        def element(at: Sequence[Index]) -> Expr:
            return weight[[at[0] // own * channels + at[1], at[0] % own, *at[2:]]]

        shape = (filters, channels, *weight.shape[2:])
        return self._compute("filters", shape, weight.dtype, element)

    def means(self) -> Value:
        """In float32, so that averaging loses none of the accuracy that it gains."""
        taps, filters = self._call.a, self._filters()
        for dim in range(2, taps.rank):
            taps = self._tap_means(taps, dim)
        channels, *window = filters.shape[1:]
        per_group = filters.shape[0] // (taps.shape[1] // channels)

        def element(at: Sequence[Index]) -> Expr:
            k, *tap = over = [loop("k", size) for size in (channels, *window)]
            source = at[1] // per_group * channels + k
            return fold("sum", over, taps[[at[0], source, *tap]] * filters[[at[1], k, *tap]])

        shape = (*self._image.shape[:2], *[ONE] * len(window))
        return self._compute("mean", shape, torch.float32, element)


def _convolution(node: Node | None) -> Conv | TransposedConv | None:
    """What makes this node's result, if averaging first is less work. `algebra.py` has the 1x1."""
    call = node.result_of if isinstance(node, Compute) else node
    if node is None or not isinstance(call, Conv | TransposedConv):
        return None
    filters = call.b.shape[0] // call.groups if isinstance(call, Conv) else call.b.shape[1]
    pixels, taps = (product(value.shape[2:]).example for value in (node.writes[0], call.b))
    is_small = (call.a.shape[0] * call.b.numel).example <= MAX_SMALL
    is_worthwhile = (
        filters.example >= MIN_FILTERS
        and pixels >= (MIN_PIXELS if is_small else MIN_PIXELS_IF_LARGE)
        and all(size.example <= MAX_LENGTH for size in call.a.shape[2:])
    )
    return call if is_worthwhile and (taps > 1 or math.prod(call.stride) > 1) else None


def _rewritten(
    pool: Compute, total: PixelSum, makers: Mapping[Value, Node], users: Mapping[Value, list[Node]]
) -> dict[Node, list[Node]]:
    image, chain = total.source, list[tuple[Compute, Value]]()
    while len(users[image]) == 1 and image.role == "temp" and image.dtype == pool.out.dtype:
        maker = makers.get(image)
        if maker and (call := _convolution(maker)):
            break
        if not (isinstance(maker, Compute) and (operand := _affine_operand(maker))):
            return {}
        chain.append((maker, image := operand))
    else:
        return {}
    rewrite = _Rewrite(call, image, (*maker.origins, *pool.origins))
    means, count = rewrite.means(), expr.number(product(image.shape[2:])).to(torch.float32)

    def element(at: Sequence[Index]) -> Expr:
        value: Expr = means[at]
        for node, source in reversed(chain):
            value = expr.swap(node.element(at), source[at], value)
        return value if total.is_mean else value * count

    origins = (*(origin for node, _ in reversed(chain) for origin in node.origins), *pool.origins)
    last = Compute.define(pool.out, element, dict.fromkeys(origins))
    return {maker: rewrite.nodes, pool: [last]}


def average_before_convolving(graph: Graph) -> None:
    makers, users = graph.producers(), graph.users()
    new: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node, Compute) and isinstance(node.result_of, PixelSum):
            new |= _rewritten(node, node.result_of, makers, users)
    if new:
        graph.replace(new)
        remove_dead(graph)
