"""Writes the tables of docs/performance.md from benchmarks/results.csv.

usage: python benchmarks/tables.py [SUITE RESULTS_JSON]

With arguments, the rows of that `stitch bench` run first replace the suite's rows in the file.
A table stands between `<!-- KIND SUITE... -->` and `<!-- end -->`.
"""

import csv
import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from stitch_agents.bench.records import BEST, PEERS, Row
from stitch_agents.jobs import parse

RESULTS = Path(__file__).with_name("results.csv")
PAGE = RESULTS.parent.parent / "docs" / "performance.md"
FIGURES = {
    "error": "Error",
    "tolerance": "Tolerance",
    "stitch": "Stitch",
    "stitch_graph": "stitch_graph",
    **{peer: peer for peer in PEERS},
    "floor": "Floor",
    "speedup": "x best",
    "memory": "x memory",
}
_TABLE = re.compile(r"(?s)(<!-- (summary|rows) ([^>]+?) -->\n).*?(<!-- end -->)")

Line = dict[str, str]


def read_results() -> list[Line]:
    with RESULTS.open(newline="") as file:
        return list(csv.DictReader(file))


def _line(suite: str, row: Row) -> Line:
    figures = {
        "error": (row.error, ".0e"),
        "tolerance": (row.bound, ".0e"),
        **{name: (ms, "#.3g") for name, ms in row.measured.ms.items()},
        "floor": (row.measured.floor_ms, ".3f"),
        "speedup": (row.speedup(BEST), ".2f"),
        "memory": (row.memory, ".2f"),
    }
    texts = {name: format(value, spec) for name, (value, spec) in figures.items() if value}
    failures = dict.fromkeys(row.measured.failures, "failed")
    return {"suite": suite, "problem": row.problem.rpartition("/")[2], **failures, **texts}


def replace_suite(suite: str, report: Path) -> None:
    rows = parse(list[Row], json.loads(report.read_bytes())["rows"])
    for row in (row for row in rows if not (row.speedup(BEST) and row.side_by_side)):
        sys.exit(f"{row.problem} was not correct and timed side by side.")
    lines = [line for line in read_results() if line["suite"] != suite]
    with RESULTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["suite", "problem", *FIGURES], lineterminator="\n")
        writer.writeheader()
        writer.writerows([*lines, *(_line(suite, row) for row in rows)])


def _markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |\n" for cells in (head, *rows))
    return "".join([first, "|---" * len(head) + "|\n", *rest])


def _rows(lines: Sequence[Line]) -> str:
    shown = [key for key in FIGURES if any(line.get(key) for line in lines)]
    rows = ([line["problem"], *(line[key] for key in shown)] for line in lines)
    return _markdown(["Problem", *(FIGURES[key] for key in shown)], rows)


def _summary(suites: dict[str, list[Line]]) -> str:
    def cells(name: str) -> list[str]:
        ratios = [float(line["speedup"]) for line in suites[name]]
        figures = (statistics.geometric_mean(ratios), min(ratios))
        slower = sum(ratio < 1 for ratio in ratios)
        return [name, str(len(ratios)), *(f"{figure:.2f}" for figure in figures), str(slower)]

    return _markdown(["Suite", "Problems", "Geometric mean", "Least", "Slower"], map(cells, suites))


def with_tables(page: str) -> str:
    lines = read_results()

    def table(found: re.Match[str]) -> str:
        names = found[3].split("; ")
        suites = {name: [line for line in lines if line["suite"] == name] for name in names}
        text = _summary(suites) if found[2] == "summary" else _rows(suites[names[0]])
        return found[1] + text + found[4]

    return _TABLE.sub(table, page)


if __name__ == "__main__":
    if sys.argv[1:]:
        replace_suite(sys.argv[1], Path(sys.argv[2]))
    PAGE.write_text(with_tables(PAGE.read_text()))
