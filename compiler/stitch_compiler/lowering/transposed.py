"""Transposed convolutions, as ordinary ones.

Results that lie a stride apart use the same taps. So each place within a stride becomes a channel
of one convolution, and index arithmetic then deals those channels out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stitch_compiler.errors import require
from stitch_compiler.ir.builders import MAX_THIN
from stitch_compiler.ir.expr import Expr, constant, guard, within
from stitch_compiler.ir.graph import TransposedConv, Value
from stitch_compiler.ir.index import Index, flatten, product, unflatten
from stitch_compiler.lowering.library import Ints, batched, biased, conv, convolve
from stitch_compiler.lowering.rules import Site, lowers, per_axis


@dataclass(frozen=True)
class _Axis:
    """Input i and tap k add to result i * stride + k * dilation - padding."""

    taps: int
    stride: int
    dilation: int
    padding: int
    lead: int = 0
    """Results that are made before the first real one, and `padding` is that much less."""

    def aligned(self) -> "_Axis":
        """With strides that start where their places share the most inputs."""
        options = (replace(self, padding=self.padding - n, lead=n) for n in range(self.stride))
        return min(options, key=lambda axis: len(axis.shifts))

    @property
    def spacing(self) -> int:
        """Only results this far apart get anything."""
        return math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        return self.stride // self.spacing

    @property
    def shifts(self) -> range:
        """Where the inputs are, from result // stride."""
        reached = [(self.padding - k * self.dilation) / self.stride for k in range(self.taps)]
        found = sorted({math.ceil(shift) for shift in reached})
        return range(found[0], found[-1] + 1, math.gcd(*(f - found[0] for f in found)) or 1)

    @property
    def first(self) -> int:
        """The first result that gets anything."""
        return -self.padding % self.spacing

    def scaled_tap(self, phase: Index, offset: Index) -> Index:
        """The tap times the dilation."""
        shift = offset * self.shifts.step + self.shifts.start
        return phase * self.spacing + self.first + self.padding - shift * self.stride


def _channel_parts(weight: Value, axes: Sequence[_Axis], groups: int) -> list[Index]:
    """A channel's digits: group, places along the outer axes, filters, last place, more filters.

    A thread on tensor cores has 16 bytes of channels. If its neighbour has the same filters at the
    next place, their stores fill whole sectors of memory in either layout of the result.
    """
    filters, (*outer, last) = weight.shape[1], (Index.of(axis.phases) for axis in axes)
    width = 8 if weight.dtype.itemsize == 2 and filters.is_multiple_of(8) else 4
    is_wide = weight.shape[0].example // groups > MAX_THIN and filters.is_multiple_of(4)
    own = Index.of(width) if is_wide and last == 2 else filters
    return [Index.of(groups), *outer, filters // own, last, own]


def _filters(site: Site, weight: Value, axes: Sequence[_Axis], groups: int) -> Value:
    channels, parts = weight.shape[0] // groups, _channel_parts(weight, axes, groups)

    def element(at: Sequence[Index]) -> Expr:
        group, *outer, high, last, low = unflatten(at[0], parts)
        own, tests, taps = high * parts[-1] + low, [], []
        for axis, phase, offset in zip(axes, (*outer, last), at[2:], strict=True):
            scaled = axis.scaled_tap(phase, offset)
            taps.append(scaled // axis.dilation)
            tests += [*within(taps[-1], Index.of(axis.taps)), -(scaled % axis.dilation)]
        value = weight[[group * channels + at[1], own, *taps]]
        return guard(tests, value, constant(0, value.dtype))

    shape = [product(parts), channels, *(Index.of(len(axis.shifts)) for axis in axes)]
    return site.compute(element, shape, hint="phases")


def _transposed(site: Site, a: Value, weight: Value, axes: list[_Axis], groups: int) -> Value:
    """Without the bias."""
    shape = (a.shape[0], weight.shape[1] * groups, *site.shape[-len(axes) :])
    phased = convolve(
        site,
        a,
        _filters(site, weight, axes, groups),
        [
            (size + axis.lead + axis.stride - 1) // axis.stride
            for axis, size in zip(axes, shape[2:], strict=True)
        ],
        (1,) * len(axes),
        tuple(-axis.shifts[0] for axis in axes),
        tuple(axis.shifts.step for axis in axes),
    )
    filters, parts = weight.shape[1], _channel_parts(weight, axes, groups)

    def element(at: Sequence[Index]) -> Expr:
        placed = [(axis, i + axis.lead) for axis, i in zip(axes, at[2:], strict=True)]
        *outer, last = [i % axis.stride // axis.spacing for axis, i in placed]
        pixel = [i // axis.stride for axis, i in placed]
        group, high, low = unflatten(at[1], [parts[0], filters // parts[-1], parts[-1]])
        channel = flatten([group, *outer, high, last, low], parts)
        value = phased[[at[0], channel, *pixel]]
        tests = [-((i - axis.first) % axis.spacing) for axis, i in placed]
        return guard(tests, value, constant(0, value.dtype))

    return site.compute(element, shape)


@lowers("aten.convolution.default")
def convolution(
    site: Site,
    a: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _: Ints,
    groups: int,
) -> Value:
    if not transposed:
        return conv(site, a, weight, bias, stride, padding, dilation, groups)
    require(all(size.constant for size in weight.shape), "its filter's size varies")
    count = weight.rank - 2
    steps, gaps, pads = geometry = [per_axis(each, count) for each in (stride, dilation, padding)]
    axes = [_Axis(n.example, *rest) for n, *rest in zip(weight.shape[2:], *geometry, strict=True)]
    if weight.shape[0].example // groups > MAX_THIN:  # a plain kernel's tiles need whole strides
        axes = [axis.aligned() for axis in axes]
    out = _transposed(site, images := batched(site, a, weight), weight, axes, groups)
    site.last.result_of = TransposedConv(images, weight, steps, pads, gaps)
    return biased(site, out, bias)


@lowers("aten.conv_transpose1d", "aten.conv_transpose2d", "aten.conv_transpose3d")
def conv_transpose(
    site: Site,
    a: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    return convolution(site, a, weight, bias, stride, padding, dilation, True, extra, groups)
