"""The statistics of paired timings, and the rule that accepts a gain. Free of torch.

Both programs are called in turns, so whatever drifts, such as clocks and temperature, cancels in
the ratio of neighbouring calls. Unlike the spread of single calls, the interval of those ratios'
median narrows with more samples. It comes from their ranks, so stalls cannot move it.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal

from stitch_agents.jobs import Gain, Speedup

Mode = Literal["gpu", "region", "latency"]
"""The fields of `Gain`."""
Pair = tuple[float, float]
"""The candidate's milliseconds and the rival's."""
Sampler = Callable[[Mode, int], Sequence[Pair]]
"""Times that many pairs."""

CONFIDENCE = 0.99
MARGINS: dict[Mode, float] = {"gpu": 0.005, "region": 0.02, "latency": 0.03}
"""A change must exceed these. Equal programs lie at other addresses, which no sampling cancels."""
WARM_UP = 4
BLOCK = 16
MIN_PAIRS, MAX_PAIRS = 32, 256
CROWDED_PAIRS = 48
"""The most while all cores are busy: a latency's interval then stays wide, and other jobs wait."""
BUDGET_MS = 500
"""Of timed calls in one mode, once there are `MIN_PAIRS`."""
_RESOLUTION_MS = 1e-6


def speedup(pairs: Sequence[Pair]) -> Speedup:
    """Of pairs in which the two took turns to go first. Each two of those are one sample."""
    logs = [math.log(max(old, _RESOLUTION_MS) / max(new, _RESOLUTION_MS)) for new, old in pairs]
    samples = sorted((one + other) / 2 for one, other in zip(logs[::2], logs[1::2], strict=True))
    # The number of samples below the true median is binomial.
    count, outside, tail = len(samples), 0, 0
    while (tail := tail + math.comb(count, outside + 1)) + 1 <= 2**count * (1 - CONFIDENCE) / 2:
        outside += 1
    ms, rival_ms = (statistics.median(side) for side in zip(*pairs, strict=True))
    middle, low, high = statistics.median(samples), samples[outside], samples[-1 - outside]
    return Speedup(ms, rival_ms, math.exp(middle), math.exp(low), math.exp(high), len(pairs))


def measure(race: Sampler, mode: Mode, most: int = MAX_PAIRS) -> Speedup:
    """Samples until the interval is narrow, whichever side it favours."""
    race(mode, WARM_UP)
    pairs = [*race(mode, MIN_PAIRS)]
    while True:
        found = speedup(pairs)
        is_narrow = found.high / found.low < 1 + max(2 * MARGINS[mode], abs(found.ratio - 1) / 4)
        if is_narrow or len(pairs) >= most or sum(map(sum, pairs)) > BUDGET_MS:
            return found
        pairs += race(mode, BLOCK)


def measure_gain(race: Sampler, has_region: bool, most: int = MAX_PAIRS) -> Gain:
    region = measure(race, "region", most) if has_region else None
    return Gain(measure(race, "gpu", most), measure(race, "latency", most), region)


def _change(found: Speedup, mode: Mode) -> int:
    return (found.low > 1 + MARGINS[mode]) - (found.high < 1 - MARGINS[mode])


def is_gain(gain: Gain) -> bool:
    """Faster by one measure, and the whole call is slower by neither.

    A gain in a small region can be lost in the whole call's noise, so that need only lean its way.
    """
    whole = (_change(gain.gpu, "gpu"), _change(gain.latency, "latency"))
    is_local = gain.region is not None and _change(gain.region, "region") > 0 and gain.gpu.ratio > 1
    return min(whole) >= 0 and (max(whole) > 0 or is_local)


def is_loss(gain: Gain) -> bool:
    """The whole call is slower by one measure, and faster by neither."""
    return _change(gain.gpu, "gpu") + _change(gain.latency, "latency") < 0


def inverse(gain: Gain) -> Gain:
    """The same race, as the rival saw it."""

    def turned(s: Speedup) -> Speedup:
        return Speedup(s.rival_ms, s.ms, 1 / s.ratio, 1 / s.high, 1 / s.low, s.pairs)

    return Gain(turned(gain.gpu), turned(gain.latency), gain.region and turned(gain.region))


def ratio_of(gain: Gain) -> float:
    """One figure for the whole call: its latency where that changed, or else its GPU time."""
    return (gain.latency if _change(gain.latency, "latency") else gain.gpu).ratio
