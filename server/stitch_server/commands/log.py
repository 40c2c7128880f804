"""`stitch log`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from stitch_server import run_table
from stitch_server.commands.common import JsonOption


def log(
    run: Annotated[str, typer.Argument(help="A run's folder or name, or last.")] = "last",
    as_json: JsonOption = False,
) -> int:
    """Show a run of `stitch optimize` as a table, whether or not it has ended."""
    from stitch_agents.llm.log import Transcript, find_run

    transcript = Transcript(find_run(run))
    if as_json:
        end = transcript.end or {}
        told = {"log": str(transcript.folder), "tokens": transcript.tokens}
        told |= {"stopped": end.get("stopped"), "best": end.get("best")}
        print(json.dumps(told | {"attempts": [*map(asdict, transcript.attempts)]}))
    else:
        run_table.show_run(transcript)
    return 0


def register(app: typer.Typer) -> None:
    app.command()(log)
