"""The geometry of the page's timeline and roofline plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stitch_profiles import formatting, gpus
from stitch_profiles.records import Gpu, Hotspot, Run

WIDTH, HEIGHT = 860, 380
LEFT, RIGHT, TOP, BOTTOM = 64, 150, 14, 40
MAX_POINTS = 150
_ROOFS = {"half": "16-bit", "tf32": "TF32", "scalar": "float32", "float64": "float64"}


@dataclass(frozen=True)
class Tick:
    at: float
    text: str


@dataclass(frozen=True)
class Roof:
    name: str
    points: str
    """For an SVG polyline."""
    y: float


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    radius: float
    run: Run
    hotspot: Hotspot
    text: str


@dataclass(frozen=True)
class Roofline:
    across: list[Tick]
    up: list[Tick]
    roofs: list[Roof]
    points: list[Point]


def time_ticks(ms: float) -> list[Tick]:
    """At round times, as percentages of `ms`."""
    decade = 10 ** math.floor(math.log10(ms / 4))
    step = next(decade * n for n in (1, 2, 5, 10) if ms / (decade * n) <= 8)
    times = (n * step for n in range(math.ceil(0.95 * ms / step)))
    return [Tick(100 * time / ms, formatting.time(time) if time else "0") for time in times]


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)


def roofline(gpu: Gpu, runs: Sequence[Run]) -> Roofline | None:
    """On logarithmic axes: operations for each byte moved, against TFLOP/s."""
    measured = [
        (run, hotspot, work.flops / work.bytes, work.flops / hotspot.ms / 1e9)
        for run in runs
        for hotspot in [each for each in run.hotspots if each.kind == "kernel"][:MAX_POINTS]
        if (work := hotspot.work) and work.flops and work.bytes and hotspot.ms
    ]
    if not measured:
        return None
    slope = gpu.bandwidth / 1000
    needs_float64 = any(h.work and h.work.arithmetic == "float64" for _, h, _, _ in measured)
    kinds = [kind for kind in _ROOFS if kind != "float64" or needs_float64]
    peaks = {gpus.peak(gpu, kind): _ROOFS[kind] for kind in kinds}
    across = _decades([0.1, 4 * max(peaks) / slope, *(point[2] for point in measured)])
    up = _decades([slope * 10 ** across[0], 1.5 * max(peaks), *(point[3] for point in measured)])

    def x(intensity: float) -> float:
        share = (math.log10(intensity) - across[0]) / (len(across) - 1)
        return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)

    def y(rate: float) -> float:
        share = (math.log10(rate) - up[0]) / (len(up) - 1)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP), 1)

    start = f"{LEFT},{y(slope * 10 ** across[0])}"
    return Roofline(
        [Tick(x(10**n), f"{10**n:,g}") for n in across],
        [Tick(y(10**n), f"{10**n:,g}") for n in up],
        [
            Roof(
                f"{name}: {formatting.rate(peak)}",
                f"{start} {x(peak / slope)},{y(peak)} {WIDTH - RIGHT},{y(peak)}",
                y(peak),
            )
            for peak, name in peaks.items()
        ],
        [
            Point(
                x(intensity),
                y(rate),
                round(3 + 16 * math.sqrt(hotspot.share), 1),
                run,
                hotspot,
                f"{formatting.title(hotspot)}: {formatting.time(hotspot.ms)}, "
                f"{formatting.rate(rate)}",
            )
            for run, hotspot, intensity, rate in measured
        ],
    )
