"""`stitch index`."""

import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from stitch_agents.jobs import JobError, Status
from stitch_agents.llm.choice import choose_endpoint
from stitch_agents.llm.messages import EndpointError
from stitch_agents.llm.retrieval.library import Library
from stitch_server import run_table
from stitch_server.commands.common import JsonOption
from stitch_server.commands.optimize import BaseUrlOption


def index(
    folders: Annotated[
        list[Path] | None, typer.Argument(help="Folders of documents. Without any, list them.")
    ] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Remove these folders.")] = False,
    embedding_model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Search these by meaning too, with this model."),
    ] = None,
    base_url: BaseUrlOption = None,
    search: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Show the passages that these would find.")
    ] = None,
    as_json: JsonOption = False,
) -> int:
    """Index your documents, for the Planner and the Verifier to quote."""

    def embed(model: str, texts: Sequence[str]) -> list[list[float]]:
        from stitch_agents.llm.client import Client

        with closing(Client(choose_endpoint(base_url))) as client:
            return client.embed(model, texts)

    library = Library(embed=embed)
    try:
        for folder in folders or ():
            if forget:
                library.forget(folder.resolve())
            else:
                library.add(folder.resolve(), embedding_model)
    except EndpointError as error:
        raise JobError.of(Status.UNDECIDED, "endpoint", str(error)) from error
    passages, problems = library.search(search) if search else ([], [])
    if as_json:
        found = {"passages": [*map(asdict, passages)], "findings": [*map(asdict, problems)]}
        print(json.dumps({"folders": library.folders(), **found}))
    elif search:
        quoted = [f"[{passage.source}]\n{passage.text}\n" for passage in passages]
        run_table.show_lines([*(p.message for p in problems), *(quoted or ["Nothing matches."])])
    else:
        listed = [f"{count:>7} passages  {folder}" for folder, count in library.folders().items()]
        run_table.show_lines(listed or ["No folder is indexed."])
    return 0


def register(app: typer.Typer) -> None:
    app.command()(index)
