"""Shows progress and results in a terminal. Names from user code stay text, never markup."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from stitch_agents.jobs import Finding, Result, Status
from stitch_agents.jobs.workers.pool import Progress
from stitch_runtime.record import read_record
from stitch_server import usage, wording
from stitch_server.doctor import Check

_COLOURS = {"error": "bold red", "warning": "yellow", "info": "cyan"}


def plain(text: str, style: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text), style)


def short(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """On stderr: a spinner in a terminal, and a line for each stage in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("Starting") as status:
            yield lambda stage: status.update(plain(stage))
        return
    shown = [""]

    def log(stage: str) -> None:
        if (kind := stage.partition(":")[0]) != shown[-1]:
            shown.append(kind)
            console.print(plain(f"{kind}..."), soft_wrap=True)

    yield log


def show_finding(console: Console, finding: Finding) -> None:
    place = f"{short(finding.file)}:{finding.line}: " if finding.file else ""
    severity = plain(f"{finding.severity}: ", _COLOURS[finding.severity])
    code = plain(f" [{finding.code}]", "dim")
    console.print(plain(place, "bold") + severity + plain(finding.message) + code, soft_wrap=True)


def _coverage(result: Result) -> str | None:
    if result.coverage is None:
        return None
    if result.parent_coverage is None:
        return f"{result.coverage:.0%} of operators outside PyTorch"
    return (
        f"{result.parent_coverage:.0%} of the whole model's operators outside PyTorch, "
        f"and {result.coverage:.0%} of the submodule's"
    )


def show_result(result: Result) -> None:
    console = Console(stderr=result.status == Status.BAD_INPUT)
    for finding in result.findings:
        show_finding(console, finding)
    for line in result.diff.splitlines():
        console.print(plain(line, {"+": "green", "-": "red"}.get(line[:1], "")), soft_wrap=True)
    if result.status == Status.BAD_INPUT:
        return
    colour = {True: "bold green", False: "bold red", None: "bold yellow"}[result.correct]
    wrapper = Path((result.files or {}).get("module", ""))
    record = read_record(wrapper) if wrapper.name else None
    rows: list[tuple[str, Sequence[str | None], str]] = [
        ("Wrote", [short(path) for path in (result.files or {}).values()], ""),
        ("Takes", [usage.shapes(record)] if record else [], ""),
        ("Use", usage.lines(wrapper, Path.cwd()) if record else [], ""),
        ("Plan", result.plan, ""),
        ("Coverage", [_coverage(result)], ""),
        ("Error", [wording.accuracy(result)], ""),
        ("Time", [wording.speed(result)], ""),
        ("Verdict", [wording.verdict(result)], colour),
    ]
    for label, lines, style in rows:
        _show_row(console, label, lines, style)


def _show_row(console: Console, label: str, lines: Iterable[str | None], style: str = "") -> None:
    for position, line in enumerate(filter(None, lines)):
        head = plain(f"{'' if position else label:<10}", "bold")
        console.print(head + plain(line, style), soft_wrap=True)


def show_written(paths: Iterable[str]) -> None:
    _show_row(Console(), "Wrote", map(short, paths))


def show_checks(checks: Sequence[Check]) -> None:
    console = Console()
    for check in checks:
        mark = (
            plain("ok       ", "green")
            if check.ok
            else plain("missing  ", _COLOURS[check.severity])
        )
        console.print(
            mark + plain(f"{check.name:<19}", "bold") + plain(check.detail), soft_wrap=True
        )
