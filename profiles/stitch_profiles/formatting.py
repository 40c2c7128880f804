"""A profile's figures in words, the same in the terminal, the page and the editor."""

import re
from pathlib import Path

from stitch_profiles.lines import Row
from stitch_profiles.records import Counters, HotLine, Hotspot, Profile, Run
from stitch_profiles.sources import short_name

MAX_NAME = 44
_TOOLS = {
    "nsys": "Nsight Systems",
    "cupti": "CUPTI, through torch.profiler",
    "ncu": "Nsight Compute",
}


def _scaled(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}" if value < 999.5 else f"{value:,.0f} {prefix}{unit}"


def size(count: float) -> str:
    return _scaled(count, "B")


def operations(count: float) -> str:
    return _scaled(count, "FLOP")


def rate(teraflops: float) -> str:
    return _scaled(teraflops * 1e12, "FLOP/s")


def time(ms: float) -> str:
    if ms < 0.9995:
        return f"{ms * 1000:.3g} µs" if ms >= 0.001 else f"{ms * 1000:.1f} µs"
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:.2f} s"


def _counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (round(count) != 1)}"


def source(profile: Profile) -> str:
    if profile.tool == "estimate":
        return "Estimates from tensor shapes: nothing was measured"
    return f"Measured with {_TOOLS[profile.tool]}" + (
        f", on {profile.card.name}" if profile.card else ""
    )


def totals(run: Run) -> str:
    works = [hotspot.work for hotspot in run.hotspots if hotspot.work]
    if not run.calls:
        flops, moved = sum(work.flops for work in works), sum(work.bytes for work in works)
        return f"an estimated {operations(flops)} and {size(moved)} moved"
    launches = sum(hotspot.count for hotspot in run.hotspots if hotspot.kind == "kernel")
    kernels = f"{time(run.kernel_ms)} in {_counted(launches, 'kernel')}"
    placed = f"{run.attributed:.1%} of kernel time has a line"
    if launches and not run.timeline:
        return f"{kernels}; {placed}"
    whole = time(run.ms) + " a call" * (run.label != "program")
    if run.recorded_ms and run.recorded_ms > 1.05 * run.ms:
        whole += f" ({time(run.recorded_ms)} under the profiler)"
    return f"{whole}: {kernels}, {time(run.idle_ms)} idle; {placed}"


def kernel_name(demangled: str) -> str:
    """CUTLASS has one kernel, whose template argument says what it is."""
    wrapped = re.search(r"cutlass::Kernel\d*<(\w+)>", demangled)
    return wrapped[1] if wrapped else short_name(demangled)


def what(hotspot: Hotspot) -> str:
    """What the time or the work is spent on."""
    if hotspot.kind == "gap":
        return "idle before launches" if hotspot.count > 1.5 else "idle before a launch"
    if hotspot.kind == "sync":
        return f"idle after {_counted(hotspot.count, 'wait')} for the GPU"
    if hotspot.kind == "copy":
        return ", ".join(kernel.name for kernel in hotspot.kernels)
    if hotspot.work and not hotspot.step and not hotspot.cuda:
        names = [operator.partition("(")[0] for operator in hotspot.work.operators]
    else:
        names = [kernel_name(kernel.name) for kernel in hotspot.kernels]
    names = list(dict.fromkeys(name[:MAX_NAME] + "…" * (len(name) > MAX_NAME) for name in names))
    shown = 2 if max(map(len, names), default=0) > MAX_NAME // 2 else 5
    return ", ".join(names[:shown]) + ", …" * (len(names) > shown)


def title(hotspot: Hotspot) -> str:
    name = hotspot.step or hotspot.module
    return what(hotspot) + f" in {name}" * bool(name.strip("*."))


def operation(hotspot: Hotspot) -> str:
    """As `title`, but a step goes by its id: a library's kernel names say little."""
    if hotspot.kind in ("gap", "sync", "copy"):
        return title(hotspot)[:1].upper() + title(hotspot)[1:]
    if not hotspot.step:
        return title(hotspot)
    named = [op.partition("(")[0] for op in hotspot.work.operators] if hotspot.work else []
    steps = [*dict.fromkeys(named)] if hotspot.step == "*" and named else [hotspot.step]
    return f"Step{'s' * (len(steps) > 1)} {', '.join(steps[:3])}" + ", …" * (len(steps) > 3)


def counters(seen: Counters) -> str:
    facts = [f"{seen.compute:.0%} of peak compute", f"{seen.memory:.0%} of peak memory"]
    if seen.occupancy is not None:
        facts.append(f"occupancy {seen.occupancy:.0%}")
    if seen.spills:
        facts.append(f"{seen.spills:,} local memory accesses")
    for share, name in ((seen.uncoalesced, "uncoalesced"), (seen.bank_conflicts, "bank conflicts")):
        if share >= 0.05:
            facts.append(f"{share:.0%} {name}")
    return f"{seen.bound}-bound: {', '.join(facts)}"


def advice(hotspot: Hotspot) -> str:
    saving = f" Saves at most {time(hotspot.saving_ms)}." if hotspot.saving_ms else ""
    return hotspot.action + saving


def sentence(hotspot: Hotspot) -> str:
    """All of it on one line, of which an editor may show only the start."""
    if hotspot.kind == "estimate" and hotspot.work:
        cost = f"an estimated {operations(hotspot.work.flops)} and {size(hotspot.work.bytes)}"
    else:
        cost = f"{time(hotspot.ms)} ({hotspot.share:.0%})"
    seen = f" It is {counters(hotspot.counters)}." if hotspot.counters else ""
    lead, names = operation(hotspot), what(hotspot)
    kernels = f" Kernels: {names}." * (hotspot.kind == "kernel" and not lead.startswith(names))
    said = f"{lead}, {cost}. {advice(hotspot)}".strip() + seen + kernels
    return said.replace("….", "…")


def hot_line(line: HotLine) -> str:
    facts = [f"{line.share:.0%} of samples"]
    if line.uncoalesced >= 0.05:
        facts.append(f"wastes {line.uncoalesced:.0%} of global traffic")
    if line.bank_conflicts >= 0.05:
        facts.append(f"causes {line.bank_conflicts:.0%} of shared traffic, by bank conflicts")
    if line.spills:
        facts.append(f"{line.spills:,} local memory accesses")
    return ", ".join(facts)


def parts(row: Row) -> str:
    """The longest of a row's several submodules, steps or lines."""

    def name(part: Hotspot) -> str:
        if part.kind == "gap" and part.place:
            return f"{Path(part.place.file).name}:{part.place.line}"
        return part.step or part.module or "the line itself" * bool(part.place) or "no line"

    if len(row.parts) < 2:
        return ""
    listed = (f"{name(p)} {time(p.ms) if p.ms else format(p.share, '.1%')}" for p in row.parts[:3])
    more = f", and {len(row.parts) - 3} more" * (len(row.parts) > 3)
    return ", ".join(listed) + more
