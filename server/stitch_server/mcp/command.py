"""`stitch mcp`. The SDK is imported only to serve."""

import os
from pathlib import Path
from typing import Annotated

import typer

from stitch_agents.jobs import JobError, Status
from stitch_server.lsp.consent import Consent
from stitch_server.run_table import show_lines


def mcp(
    workspace: Annotated[
        Path,
        typer.Argument(exists=True, file_okay=False, help="The project. By default, this folder."),
    ] = Path(),
    allow: Annotated[
        bool, typer.Option("--allow", help="Let Stitch run this project's code, and exit.")
    ] = False,
) -> int:
    """Serve a coding agent over the Model Context Protocol, on stdin and stdout."""
    workspace = workspace.resolve()
    if allow:
        Consent().give(workspace)
        if not Consent().is_given(workspace):
            raise JobError.of(Status.BAD_INPUT, "cannot-write", "Your consent was not recorded.")
        show_lines([f"Stitch may now run the code in {workspace}, for an agent or an editor."])
        return 0
    from stitch_server.mcp.server import serve_stdio

    os.chdir(workspace)
    serve_stdio(workspace)
    return 0
