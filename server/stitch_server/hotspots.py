"""Shows a profile in a terminal, as a ranked table for each run."""

import io
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stitch_agents.jobs import Result, Status
from stitch_profiles import formatting
from stitch_profiles.advice import FAULTS
from stitch_profiles.lines import Row, ranked
from stitch_profiles.records import Place, Run
from stitch_profiles.sources import text_of
from stitch_server.terminal import plain, short, show_finding

LOG_WIDTH = 140
MAX_FAULTS = 10


def _at(place: Place) -> str:
    return f"{short(place.file)}:{place.line}"


def _code(place: Place) -> str:
    lines = text_of(Path(place.file)).split("\n")
    return lines[place.line - 1].strip()[:100] if 0 < place.line <= len(lines) else ""


def _details(row: Row, explained: dict[str, str]) -> Text:
    hotspot = row.total
    place = hotspot.place or hotspot.cuda
    where = _at(place) if place else "several lines" if row.parts[1:] else "no line"
    head = plain(where, "bold")
    rows = [head + plain(f"  {_code(place)}" if place else "", "dim")]
    cuda = f"  {_at(hotspot.cuda)}" if hotspot.cuda and hotspot.place else ""
    title = formatting.title(hotspot)
    rows.append(plain(title, "yellow" * (hotspot.cause in FAULTS)) + plain(cuda, "bold"))
    if parts := formatting.parts(row):
        rows.append(plain(parts, "dim"))
    if counters := hotspot.counters:
        rows.append(plain(formatting.counters(counters)))
        rows += [
            plain(f"{_at(line.place)}  {formatting.hot_line(line)}  {_code(line.place)}", "dim")
            for line in sorted(counters.lines, key=lambda line: line.place != hotspot.culprit)[:3]
        ]
    earlier = explained.get(hotspot.action)
    action = earlier or hotspot.action
    explained.setdefault(hotspot.action, f"As for {where}, above." if place else "As above.")
    return Text("\n").join([*rows, plain(action, "cyan")])


def _table(run: Run, top: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 1))
    measured = ("time", "share", "count", "can save")
    for heading in measured if run.calls else ("operations", "bytes", "share"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("line, cost and next action", overflow="fold")
    lines, explained = ranked(run), dict[str, str]()
    # A fault is worth knowing of, however short it was here.
    faults = [
        row
        for row in lines[top:]
        if row.total.cause in FAULTS and (row.total.place or row.total.cuda)
    ]
    shown = lines[:top] + faults[:MAX_FAULTS]
    for row in shown:
        hotspot = row.total
        share = f"{hotspot.share:.1%}"
        if run.calls or not hotspot.work:
            count = f"{hotspot.count:,.0f}"
            cells = [formatting.time(hotspot.ms), share, count, formatting.time(hotspot.saving_ms)]
        else:
            cells = [
                formatting.operations(hotspot.work.flops),
                formatting.size(hotspot.work.bytes),
                share,
            ]
        table.add_row(*cells, _details(row, explained))
    if len(lines) > len(shown):
        rest = sum(row.total.share for row in lines) - sum(row.total.share for row in shown)
        table.caption = f"Not shown: {rest:.1%}. `--top {len(lines)}` shows all."
        table.caption_justify = "left"
    return table


def show(result: Result, top: int) -> None:
    console = Console(stderr=not result.profile and result.status == Status.BAD_INPUT)
    if isinstance(console.file, io.TextIOWrapper):
        console.file.reconfigure(errors="replace")  # an ASCII terminal has no µ
    if not console.is_terminal:
        console.width = max(console.width, LOG_WIDTH)
    if result.profile:
        profile = result.profile
        console.print(plain(formatting.source(profile), "bold"))
        for run in profile.runs:
            console.print()
            console.print(plain(f"{run.name}: ", "bold") + plain(formatting.totals(run)))
            console.print(_table(run, top))
        console.print()
    for finding in result.findings:
        if not result.profile or finding.severity == "error" or finding.code == "profile-note":
            show_finding(console, finding)
    for path in (result.files or {}).values():
        console.print(plain(f"Wrote {short(path)}"), soft_wrap=True)
