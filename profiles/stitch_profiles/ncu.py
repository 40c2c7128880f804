"""What Stitch asks of Nsight Compute, and the counters and hottest lines that it makes of that."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stitch_profiles import ncu_csv
from stitch_profiles.gpus import Device
from stitch_profiles.ncu_csv import Launch, number
from stitch_profiles.records import Bound, Counters, HotLine, Place, ProfileError
from stitch_profiles.sources import Definitions, Workspace, short_name

SECTIONS = ("SpeedOfLight", "Occupancy", "LaunchStats", "SourceCounters")
METRICS = ("smsp__inst_executed_op_local_ld.sum", "smsp__inst_executed_op_local_st.sum")
_IN_FULL_SET = tuple(name.replace("__inst", "__sass_inst") for name in METRICS)
"""The same counts, as `--set full` records them."""
SITE = "stitch_site_"
"""With a number behind it, the name of the range around a chosen site."""
BUSY = 0.6
"""Nsight Compute's own rule: below this share of both peaks, a kernel is bound by latency."""
MAX_LINES = 5

Locate = Callable[[str, int, str], Place | None]
"""The workspace's line for a file, a line number and that line's text, if it has one."""


def flags(kernels: Sequence[str], launches: int) -> list[str]:
    """For `ncu`, to examine kernels of these names, or of any, while profiling is switched on."""
    names = {re.sub(r"\W", ".", short_name(kernel)) for kernel in kernels}
    return [
        *("--clock-control=none", "--profile-from-start=off", "--nvtx", "--import-source=yes"),
        *(f"--section={section}" for section in SECTIONS),
        f"--metrics={','.join(METRICS)}",
        "--kernel-name-base=demangled",
        *([f"--kernel-name=regex:{'|'.join(sorted(names))}"] if names else []),
        f"--launch-count={launches}",
    ]


def counterpart(launches: Sequence[Launch], site: str, kernel: str) -> Launch | None:
    """The site's longest launch of this kernel. The profilers spell template arguments apart."""
    inside = (x for x in launches if x.has_counters and re.search(rf"{site}(?!\d)", x.ranges))
    alike = (x for x in inside if short_name(x.kernel) == short_name(kernel))
    return max(alike, key=lambda launch: launch.nanoseconds, default=None)


def device_of(launch: Launch) -> Device:
    def attribute(name: str) -> int:
        return int(launch.metrics.get(f"device__attribute_{name}", 0))

    capability = [attribute(f"compute_capability_{part}") for part in ("major", "minor")]
    # Clocks are in kHz, and memory moves data twice in each.
    bandwidth = 2e3 * attribute("memory_clock_rate") * attribute("global_memory_bus_width") / 8
    clock = 1e3 * attribute("clock_rate")
    return Device(launch.gpu, capability, attribute("multiprocessor_count"), clock, bandwidth)


def locator(workspace: Workspace, definitions: Definitions, name: str) -> Locate:
    """For the source page of the kernel of this name."""
    kernel = definitions.kernel(name)

    def locate(file: str, line: int, code: str) -> Place | None:
        if kernel and file.endswith(".cu") and Path(file).name == Path(kernel.file).name:
            file = kernel.file  # a cached build may have been made from a copy elsewhere
        if workspace.holds(here := str(workspace.find(file))):
            return Place(here, line)
        return kernel and definitions.embedded(code, kernel)

    return locate


_FIGURES = {
    "samples": ("# Samples", "Warp Stall Sampling (All Samples)"),
    "sectors": ("L2 Theoretical Sectors Global Excessive",),
    "wavefronts": ("L1 Wavefronts Shared Excessive",),
    "executed": ("Instructions Executed",),
}


@dataclass(frozen=True)
class _Instruction:
    place: Place | None
    samples: float
    sectors: float
    wavefronts: float
    spills: float


def _rows(source_page: str) -> Iterator[list[str]]:
    """A cell can hold a line's end, as it does for a source file from Windows."""
    try:
        yield from csv.reader(io.StringIO(source_page, newline=""))
    except csv.Error as error:
        raise ProfileError(f"Nsight Compute's export is damaged: {error}.") from error


def _instructions(source_page: str, locate: Locate) -> dict[str, _Instruction]:
    """By address. Each line of source is followed by its instructions, which alone are counted."""
    file, place, header = "", None, list[str]()
    found: dict[str, _Instruction] = {}
    for row in _rows(source_page):
        if row[:1] in (["File Path"], ["File Name"]):
            file, place = row[-1], None
        elif "Address" in row and "Source" in row:
            header = row
        elif header and len(row) == len(header):
            cells = dict(zip(header, row, strict=True))  # of the two named Source, the SASS stays
            if header[0] == "Line No" and row[0].isdecimal():
                place = locate(file, int(row[0]), row[1])
            elif cells["Address"].startswith("0x") and (place or cells["Address"] not in found):
                figures = {
                    key: next((number(cells[n]) or 0 for n in names if n in cells), 0)
                    for key, names in _FIGURES.items()
                }
                spills = figures.pop("executed") * bool(re.search(r"\b(LD|ST)L\b", cells["Source"]))
                found[cells["Address"]] = _Instruction(place, **figures, spills=spills)
    return found


def _hot_lines(
    instructions: Sequence[_Instruction], sectors: float, wavefronts: float
) -> tuple[HotLine, ...]:
    samples = sum(instruction.samples for instruction in instructions)
    groups: dict[Place, list[_Instruction]] = {}
    for instruction in instructions:
        if instruction.place:
            groups.setdefault(instruction.place, []).append(instruction)
    lines = [
        HotLine(
            place,
            sum(each.samples for each in group) / (samples or math.inf),
            sum(each.sectors for each in group) / (sectors or math.inf),
            sum(each.wavefronts for each in group) / (wavefronts or math.inf),
            round(sum(each.spills for each in group)),
        )
        for place, group in groups.items()
    ]
    lines.sort(key=lambda line: -line.share)
    # A stall is sampled where a value is used, so the line at fault need not be a hot one.
    return tuple(
        line
        for rank, line in enumerate(lines)
        if (rank < MAX_LINES and line.share >= 0.01)
        or max(line.uncoalesced, line.bank_conflicts) >= 0.05
        or (line.spills and line.spills == max(other.spills for other in lines))
    )


def counters_of(launch: Launch, source_page: str, locate: Locate) -> Counters:
    metrics = launch.metrics
    compute, memory, dram = (
        metrics.get(name, 0) / 100 for name in (ncu_csv.COMPUTE, ncu_csv.MEMORY, ncu_csv.DRAM)
    )
    bound: Bound = "memory" if memory >= compute else "compute"
    sectors, wavefronts = metrics.get(ncu_csv.SECTORS, 0), metrics.get(ncu_csv.WAVEFRONTS, 0)
    ideal_sectors = metrics.get(f"{ncu_csv.SECTORS}_ideal", sectors)
    ideal_wavefronts = metrics.get(f"{ncu_csv.WAVEFRONTS}_ideal", wavefronts)
    occupancy = metrics.get(ncu_csv.OCCUPANCY)
    return Counters(
        bound if max(compute, memory) >= BUSY else "latency",
        compute,
        memory,
        dram,
        occupancy and occupancy / 100,
        int(metrics.get(ncu_csv.REGISTERS, 0)) or None,
        metrics.get(ncu_csv.WAVES),
        round(
            max(sum(metrics.get(name, 0) for name in names) for names in (METRICS, _IN_FULL_SET))
        ),
        max(sectors - ideal_sectors, 0) / (sectors or math.inf),
        max(wavefronts - ideal_wavefronts, 0) / (wavefronts or math.inf),
        _hot_lines([*_instructions(source_page, locate).values()], sectors, wavefronts),
    )
