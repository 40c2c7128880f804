"""Shows a run of the language-model loop in a terminal. A model's words stay text, never markup."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from stitch_server import terminal

if TYPE_CHECKING:
    from stitch_agents.llm.log import Transcript
    from stitch_agents.llm.records import Attempt
    from stitch_agents.optimize.outcome import Outcome

_STYLES = {
    "kept": "bold green",
    "faster": "green",
    "not-faster": "",
    "unmeasured": "",
    "undecided": "yellow",
}
_ENDINGS = {
    "finished": "the plan was finished",
    "iterations": "the iterations were used up",
    "time": "the time was used up",
    "tokens": "the tokens were used up",
    "endpoint": "the model's server failed",
    "cancelled": "you cancelled it",
    "error": "of an error",
}


def show_lines(lines: Iterable[str]) -> None:
    for line in lines:
        Console().print(terminal.plain(line), soft_wrap=True)


def _show_attempts(attempts: Sequence["Attempt"], routes: dict[str, str]) -> None:
    table = Table("Try", "Of", "Task", "Verdict", "ms", *["Route"] * bool(routes), "Why", box=None)
    for attempt in attempts:
        cells = [attempt.id, attempt.parent, f"{attempt.skill}: {attempt.task[:60]}"]
        table.add_row(
            *map(terminal.plain, cells),
            terminal.plain(attempt.verdict, _STYLES.get(attempt.verdict, "red")),
            f"{attempt.ms:.3f}" if attempt.ms else "",
            *[terminal.plain(routes.get(attempt.id, ""))] * bool(routes),
            terminal.plain(attempt.reason.partition("\n")[0][:120]),
        )
    if attempts:
        Console().print(table)


def _ending(summary: str, stopped: str, tokens: int, folder: object) -> list[str]:
    why = f"It stopped because {_ENDINGS.get(stopped, stopped)}"
    return [summary, f"{why}, after {tokens:,} tokens. Its log is in {folder}"]


def show_outcome(outcome: "Outcome") -> None:
    _show_attempts(outcome.attempts, {})
    result = outcome.result
    # A plan comes only from stitching it first.
    written = ("module", "cuda") if result.plan else ("cuda",) if outcome.best else ()
    files = {role: file for role, file in (result.files or {}).items() if role in written}
    terminal.show_result(replace(result, files=files))
    if outcome.log:
        show_lines(_ending(outcome.summary(), outcome.stopped, outcome.tokens, outcome.log))


def show_run(run: "Transcript") -> None:
    _show_attempts(run.attempts, {event["candidate"]: event["route"] for event in run.of("advice")})
    if end := run.end:
        show_lines(_ending(end["summary"], end["stopped"], run.tokens, run.folder))
    else:
        show_lines(
            [f"It has spent {run.tokens:,} tokens, and has not ended. It is in {run.folder}"]
        )
