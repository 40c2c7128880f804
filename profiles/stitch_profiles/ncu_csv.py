"""Reads the launches in Nsight Compute's CSV: its raw page, its details page or its summary.

The text may be all that `ncu --csv PROGRAM` printed, from any locale, and any metric may be absent.
"""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

PEAK = ".avg.pct_of_peak_sustained_elapsed"
DURATION, COMPUTE = "gpu__time_duration.sum", f"sm__throughput{PEAK}"
MEMORY, DRAM = f"gpu__compute_memory_throughput{PEAK}", f"gpu__dram_throughput{PEAK}"
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
REGISTERS, WAVES = "launch__registers_per_thread", "launch__waves_per_multiprocessor"
SECTORS, WAVEFRONTS = "memory_l2_theoretical_sectors_global", "memory_l1_wavefronts_shared"

_LABELS = {
    "Duration": DURATION,
    "Compute (SM) Throughput": COMPUTE,
    "Compute (SM) [%]": COMPUTE,
    "Memory Throughput": MEMORY,
    "Memory [%]": MEMORY,
    "DRAM Throughput": DRAM,
    "Achieved Occupancy": OCCUPANCY,
    "Registers Per Thread": REGISTERS,
    "Waves Per SM": WAVES,
}
_EXCESS = re.compile(r"(\d+) excessive (sectors|wavefronts) \(\d+% of the total (\d+) ")
"""The details page has these figures only in the words of its rules."""
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}
_DECIMAL_COMMA = re.compile(r"[\d.\s]+,(\d{1,2}|\d{4,})")

Cell = tuple[str, str, str]
"""A metric's name, its unit and its value."""


@dataclass(frozen=True)
class Launch:
    index: int
    """Its position in the report."""
    kernel: str
    ranges: str
    """The NVTX ranges around it, outermost first."""
    device: int
    gpu: str
    """The device's name, which only the raw page has."""
    count: int
    """How many launches it is the average of."""
    metrics: Mapping[str, float]

    @property
    def nanoseconds(self) -> float:
        return self.metrics.get(DURATION, 0)

    @property
    def has_counters(self) -> bool:
        return COMPUTE in self.metrics


def number(cell: str, point: str = ".") -> float | None:
    separators = r"[\s'\u2019,]" if point == "." else r"[\s'\u2019.]"
    try:
        value = float(re.sub(separators, "", cell).replace(point, "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _rows(text: str) -> Iterator[list[str]]:
    """Line by line, so that a stray quote in a program's output costs no other line."""
    for line in re.split(r"[\r\n]+", text.removeprefix("\ufeff")):
        start = max(line.find('"ID","'), 0)  # the program's last line may lack its end
        with suppress(csv.Error):
            yield next(csv.reader([line[start:]], strict=True), [])


def _detail(row: Mapping[str, str]) -> Iterator[Cell]:
    if excess := _EXCESS.search(row.get("Rule Description", "")):
        name = SECTORS if excess[2] == "sectors" else WAVEFRONTS
        yield name, "", excess[3]
        yield f"{name}_ideal", "", str(int(excess[3]) - int(excess[1]))
    label, unit = row.get("Metric Name", ""), row.get("Metric Unit", "")
    named = re.search(r"\w+__[\w.]+", label)
    name = named[0] if named else _LABELS.get(label, label)
    if name != MEMORY or unit == "%":  # another section has a rate in bytes under that label
        yield name, unit, row.get("Metric Value") or row.get("Average", "")


def _tables(text: str) -> Iterator[tuple[dict[str, str], list[Cell]]]:
    """Each row of a launch, with the metrics in it. One that is cut short is left out."""
    header, units = list[str](), dict[str, str]()
    for row in _rows(text):
        cells = dict(zip(header, row, strict=False))
        if "Kernel Name" in row:
            header, units = row, {}
        elif "Kernel Name" not in cells:
            continue
        elif not row[0].isdecimal():
            units = units if cells["Kernel Name"] else cells
        elif "Metric Name" in header:
            yield cells, [*_detail(cells)]
        elif len(row) == len(header):
            metrics = (name for name in header if "_" in name and " " not in name)
            yield cells, [(name, units.get(name, ""), cells[name]) for name in metrics]


def _metrics(cells: list[Cell], point: str) -> dict[str, float]:
    found = {}
    for name, unit, text in cells:
        if (value := number(text, point)) is not None:
            found[name] = value * _NANOSECONDS.get(unit.removesuffix("econd"), 1)
    return found


def read_launches(text: str) -> list[Launch]:
    facts: dict[tuple[str, ...], dict[str, str]] = {}
    cells: dict[tuple[str, ...], list[Cell]] = defaultdict(list)
    for row, found in _tables(text):
        names = ("ID", "Process ID", "Kernel Name", "Block Size", "Grid Size", "Device")
        facts.setdefault(key := tuple(row.get(name, "") for name in names), row)
        cells[key] += found
    values = (value for found in cells.values() for _, _, value in found)
    point = "," if any(map(_DECIMAL_COMMA.fullmatch, values)) else "."
    return [
        Launch(
            int(number(row.get("ID", "")) or 0),
            row["Kernel Name"],
            " ".join(cell for name, cell in row.items() if "_Range:" in name),
            int(number(row.get("Device", "")) or 0),
            row.get("device__attribute_display_name", ""),
            int(number(row.get("Invocations", ""), point) or 1),
            _metrics(cells[key], point),
        )
        for key, row in facts.items()
    ]
