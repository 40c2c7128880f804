"""Windows that slide over an image, as those of a pool or a convolution do."""

from collections.abc import Sequence
from typing import NamedTuple

from stitch_compiler.ir.graph import variables
from stitch_compiler.ir.index import Index, Var


class SlidingWindow(NamedTuple):
    """Along one axis. The padding is that before it. See `conv/window.cuh`."""

    taps: int
    stride: int
    padding: int

    def span(self, count: int) -> int:
        """What the windows of so many results cover."""
        return (count - 1) * self.stride + self.taps

    def __str__(self) -> str:
        return f"SlidingWindow<{self.taps}, {self.stride}, {self.padding}>"


def sliding_windows(
    pixel: Sequence[Index], result: Sequence[Index], taps: Sequence[Var]
) -> tuple[SlidingWindow, ...] | None:
    """Down and across, if `pixel` is what lies under these taps of a result's undilated window."""
    places, windows = variables(result), []
    if not len(pixel) == len(result) == len(places) == len(taps) == 2:
        return None
    for read, place, tap in zip(pixel, places, taps, strict=True):
        if tap.extent.constant is None or (stride := read.step(place)) is None:
            return None
        windows.append(window := SlidingWindow(tap.extent.constant, stride.example, -read.example))
        if read != Index.of(place) * window.stride + Index.of(tap) - window.padding:
            return None
    return tuple(windows)
