"""Measurements in words. The Verifier's model reads them, and the Coder gets them unchanged."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from stitch_agents.jobs import Result, Speedup, Timing
from stitch_agents.llm.records import Verdict
from stitch_agents.verifier import paired
from stitch_profiles import formatting
from stitch_profiles.records import Counters, Hotspot, Profile, Run

NOISE = 0.02
MAX_FINDINGS = 4


def are_comparable(one: Result, other: Result) -> bool:
    """A result with a gain is of a race with `other`'s program, so it stands alone."""
    if one.gain:
        return bool(one.timing and one.timing.reliable)
    timings = (one.timing, other.timing)
    return one.gpu == other.gpu and all(timing and timing.reliable for timing in timings)


def is_faster(new: Result, old: Result) -> bool:
    """Beyond noise, on the same kind of GPU, and with no more left to PyTorch."""
    if not (new.correct and are_comparable(new, old) and keeps_coverage(new, old)):
        return False
    if new.gain:
        return paired.is_gain(new.gain)
    assert new.timing and old.timing
    noise = max(new.timing.spread_ms, old.timing.spread_ms, NOISE * old.timing.ms)
    return old.timing.ms - new.timing.ms > noise


def speedup(new: Result, old: Result) -> float | None:
    if not (new.timing and old.timing and are_comparable(new, old)):
        return None
    return paired.ratio_of(new.gain) if new.gain else old.timing.ms / new.timing.ms


def keeps_coverage(new: Result, old: Result) -> bool:
    return (new.coverage or 0) >= (old.coverage or 0)


def failure_of(result: Result) -> Verdict | None:
    if result.correct is None:
        return "undecided"
    by_code: dict[str, Verdict] = {"build-error": "unbuilt", "forbidden-call": "refused"}
    return None if result.correct else by_code.get(result.findings[0].code, "wrong")


def _quote(texts: Mapping[str, str], file: str | None, line: int | None) -> str:
    """A reply has other line numbers than the file that it went into."""
    found = (text for name, text in texts.items() if file and Path(name).name == Path(file).name)
    lines = next(found, "").split("\n")
    return lines[line - 1].strip()[:200] if line and 1 < line <= len(lines) else ""


def faults(result: Result, texts: Mapping[str, str]) -> str:
    errors = [f for f in result.findings if f.severity == "error"] or result.findings[:1]
    lines = []
    for finding in errors[:MAX_FINDINGS]:
        lines.append(re.sub(r" Repeat it with --seed \d+\.", "", finding.message)[:700])
        if quoted := _quote(texts, finding.file, finding.line):
            lines.append(f"    at: {quoted}")
    return "\n".join(lines)


def time_of(timing: Timing) -> str:
    return f"{timing.ms:.4f} ms ± {timing.spread_ms / 2:.4f}"


def _race(name: str, found: Speedup) -> str:
    interval = f"{found.ratio:.3f}x ({found.low:.3f} to {found.high:.3f})"
    return f"{name} {found.ms:.4f} ms against {found.rival_ms:.4f}, {interval}"


def comparison(new: Result, old: Result) -> str:
    if gain := new.gain:
        named = {"GPU time": gain.gpu, "changed steps": gain.region, "latency": gain.latency}
        races = "; ".join(_race(name, found) for name, found in named.items() if found)
        busy = ", but on a busy GPU" * (not are_comparable(new, old))
        return f"It is correct. Beside the best{busy}: {races}."
    if not (new.timing and old.timing):
        return "It is correct. It was not timed" + ", since there is no GPU" * (not new.gpu) + "."
    times = (
        f"It is correct, and takes {time_of(new.timing)} against the best's {time_of(old.timing)}"
    )
    if not are_comparable(new, old):
        return f"{times}, but on another GPU or on a busy one."
    return f"{times}."


def run_of(profile: Profile | None) -> Run | None:
    return profile.run("stitched", "candidate") if profile else None


def is_about(hotspot: Hotspot, ids: Collection[str]) -> bool:
    named = {word for kernel in hotspot.kernels for word in re.findall(r"\w+", kernel.name)}
    return hotspot.step in ids or not named.isdisjoint(ids)


def bottleneck(profile: Profile | None, ids: Collection[str]) -> str:
    run = run_of(profile)
    spots = (spot for spot in (run.hotspots if run else ()) if is_about(spot, ids))
    return next((spot.counters.bound for spot in spots if spot.counters), "")


def _counters(counters: Counters, texts: Mapping[str, str]) -> list[str]:
    launch = [(counters.registers, "{} registers"), (counters.waves, "{:.2f} waves")]
    facts = [
        formatting.counters(counters),
        *(text.format(value) for value, text in launch if value),
    ]
    quoted = ((hot, _quote(texts, hot.place.file, hot.place.line)) for hot in counters.lines[:2])
    lines = (f"  {formatting.hot_line(hot)} at: {code}" for hot, code in quoted if code)
    return [f"  ncu: {', '.join(facts)}.", *lines]


def hotspots(
    profile: Profile | None, texts: Mapping[str, str], count: int, ids: Collection[str] = ()
) -> str:
    """The dominant costs, and those of these steps or kernels."""
    if profile is None or (run := run_of(profile)) is None:
        return ""
    lines = [f"{profile.tool}: {formatting.totals(run)}."]
    own = [spot for spot in run.hotspots[count:] if is_about(spot, ids)]
    for spot in [*run.hotspots[:count], *own[:count]]:
        floor = f", against a floor of {formatting.time(spot.floor_ms)}" if spot.floor_ms else ""
        cost = f"{formatting.time(spot.ms)} ({spot.share:.0%}){floor}"
        lines.append(f"- {formatting.title(spot)}: {cost}. {formatting.advice(spot)}".rstrip())
        lines += _counters(spot.counters, texts) if spot.counters else []
    return "\n".join(lines)
