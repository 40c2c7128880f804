"""`stitch bench`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from stitch_agents.bench.records import BEST, OURS, PEERS, Row
from stitch_agents.jobs import Result, Status, parse
from stitch_agents.jobs.workers.pool import Pool
from stitch_server.commands.common import JsonOption, Mode, PrecisionOption
from stitch_server.commands.optimize import RayOption
from stitch_server.terminal import plain, short, show_finding

if TYPE_CHECKING:
    from stitch_agents.jobs.runners.base import Runner

_VERDICTS = {True: "correct", False: "wrong", None: "undecided"}


class PeersChoice(StrEnum):
    time = "time"
    reuse = "reuse"
    none = "none"


class Setting(StrEnum):
    eager = "eager"
    eager_graph = "eager_graph"
    compile = "compile"
    compile_frozen_graph = "compile_frozen_graph"
    compile_frozen_replay = "compile_frozen_replay"
    max_autotune_replay = "max_autotune_replay"


@contextmanager
def _runner(ray: str | None, jobs: int) -> Iterator["Runner"]:
    from stitch_agents.jobs.runners import open_runner
    from stitch_agents.jobs.runners.local import LocalRunner

    with (
        Pool() as pool,
        open_runner(ray) if ray else nullcontext(LocalRunner(pool, jobs)) as runner,
    ):
        yield runner


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _cells(row: Row) -> list[str]:
    measured = row.measured
    times = (
        "failed"
        if name in measured.failures
        else "\n".join(_figure(ms.get(name), ".3f") for ms in (measured.ms, measured.queued_ms))
        for name in (*OURS, *PEERS)
    )
    return [
        *(
            row.problem,
            _VERDICTS[row.correct],
            _figure(row.error, ".0e"),
            _figure(row.coverage, ".2f"),
        ),
        *times,
        *(_figure(measured.floor_ms, ".3f"), _figure(row.speedup(BEST), ".2f")),
        *(_figure(row.memory, ".2f"), f"{row.stitch_seconds:.0f}"),
    ]


def _show(report: dict[str, Any], rows: list[Row], out: Path) -> None:
    console, totals = Console(), report["totals"]
    console.width = console.width if console.is_terminal else 200
    heads = (
        "Verdict",
        "Error",
        "Coverage",
        *(name.replace("_", " ") for name in (*OURS, *PEERS)),
        "Floor",
        "x best",
        "x memory",
        "Seconds",
    )
    table = Table(
        "Problem",
        box=None,
        title=f"Milliseconds on {next((r.gpu for r in rows if r.gpu), 'no GPU')}, "
        "from an idle GPU and queued",
    )
    for head in heads:
        table.add_column(head, justify="right")
    for row in rows:
        table.add_row(*map(plain, _cells(row)))
    console.print(table)
    for row in rows:
        for finding in row.findings:
            if row.correct is not True or finding.code == "replanned":
                show_finding(console, finding)
    lines = ["{correct} of {problems} correct, {whole} with coverage 1.".format(**totals)]
    for peer, against in totals["against"].items():
        if against["compared"]:
            mean = against["geometric_mean"]
            shown = f"geometric mean {mean:.2f}x" if mean else "no mean, since a problem failed"
            lines.append(
                f"Against {peer}, on {against['compared']}: {shown}, least {against['least']:.2f}x"
                f"; faster on {against['faster']:.0%} of all."
            )
    if not all(row.has_tried(PEERS) for row in rows if row.measured.ms):
        lines.append("The best is that of the settings that were timed, which are not all.")
    if not totals["side_by_side"]:
        lines.append("Not every peer was timed side by side with Stitch.")
    if disturbed := [row.problem for row in rows if not row.measured.reliable]:
        names = ", ".join(disturbed)
        lines.append(f"Another program used the GPU while {names} ran. Run again to retime.")
    lines.append(f"Wrote {short(str(out))}/results.json and chart.svg.")
    console.print(plain("\n".join(lines)), soft_wrap=True)


def bench(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Problems, or folders of them.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="For the results. A run resumes from here.")
    ] = Path("stitch-bench"),
    precision: PrecisionOption = None,
    peers: Annotated[
        PeersChoice, typer.Option(help="Time them all, reuse their earlier times, or only verify.")
    ] = PeersChoice.time,
    against: Annotated[
        list[Setting] | None, typer.Option(help="Only this stock setting. Repeatable.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Problems under way on each GPU.")] = 4,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> int:
    """Stitch and verify many problems, and time each beside stock PyTorch."""
    from stitch_agents.bench.suite import Suite, problems_in

    targets, console, folder = problems_in(paths), Console(stderr=True), out.resolve()
    stages = defaultdict[str, set[str]](set)

    def announce(row: Row, stage: str) -> None:
        ratio = f", {speedup:.2f}x" if (speedup := row.speedup(BEST)) else ""
        (done := stages[stage]).add(row.problem)
        line = (
            f"[{stage} {len(done)}/{len(targets)}] {row.problem}: {_VERDICTS[row.correct]}{ratio}"
        )
        console.print(plain(line), soft_wrap=True)

    with _runner(ray, jobs) as runner:
        chosen = [peer for peer in PEERS if peer in (against or PEERS)]
        suite = Suite(
            runner, folder, (precision or Mode.match).value, peers.value, announce, chosen
        )
        report = suite.run(targets)
    rows = [parse(Row, row) for row in report["rows"]]
    verdicts = {row.correct for row in rows}
    status = (
        Status.WRONG
        if False in verdicts
        else Status.UNDECIDED
        if None in verdicts
        else Status.CORRECT
    )
    if as_json:
        gpu = next((row.gpu for row in rows if row.gpu), None)
        print(
            json.dumps(Result(status, device="cuda" if gpu else "host", gpu=gpu).to_json() | report)
        )
    else:
        _show(report, rows, folder)
    return status


def register(app: typer.Typer) -> None:
    app.command()(bench)
