"""`stitch profile`. It imports its readers when it runs, to spare other commands the wait."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stitch_agents.jobs import Finding, JobError, Profiling, Result, Status, Target
from stitch_agents.jobs.requests import RAW_CAPTURE
from stitch_agents.profiling.findings import result_of
from stitch_profiles.records import ProfileError
from stitch_runtime.support import write_atomically
from stitch_server import hotspots
from stitch_server.commands.common import (
    CommandWithProgram,
    InputsOption,
    JsonOption,
    OutOption,
    do,
    make_job,
)


class Tool(StrEnum):
    nsys = "nsys"
    cupti = "cupti"


def _usage(message: str) -> JobError:
    return JobError.of(Status.BAD_INPUT, "usage", message)


def _check_output(flag: str, path: Path | None, suffixes: Sequence[str]) -> None:
    """Before the wait for a profile, and so that a slip cannot replace a source file."""
    if path and (path.suffix not in suffixes or path.is_dir()):
        raise _usage(f"{flag} takes a file that ends in {' or '.join(suffixes)}, and not {path}.")
    if path and not os.access(path.absolute().parent, os.W_OK | os.X_OK):
        message = f"{path} cannot be written: its folder is missing or read-only."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message)


def _read(targets: Sequence[str | None], options: Profiling) -> Result:
    from stitch_agents.profiling.captures import read_capture

    folders = [Target.parse(target).path.parent for target in targets if target]
    try:
        return result_of(read_capture([*folders, Path.cwd()], options))
    except ProfileError as error:
        raise JobError.of(Status.BAD_INPUT, "bad-capture", str(error)) from error


def _write_page(result: Result, html: Path) -> Result:
    from stitch_profiles.page import render

    assert result.profile
    try:
        write_atomically({html: render(result.profile).encode(errors="replace")})
    except OSError as error:
        failure = Finding("cannot-write", "error", f"{html} cannot be written: {error.strerror}.")
        return replace(result, status=Status.BAD_INPUT, findings=(failure, *result.findings))
    return replace(result, files={"html": str(html.absolute())})


def profile(
    context: typer.Context,
    target: Annotated[
        str | None, typer.Argument(metavar="TARGET", help="FILE or FILE:Class: the module.")
    ] = None,
    candidate: Annotated[
        str | None,
        typer.Argument(help="A module to set beside it. By default, its generated module."),
    ] = None,
    capture: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="FILE", help="Read what nsys, ncu or torch.profiler recorded."
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the capture, as .sqlite or .nsys-rep.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a self-contained page.")
    ] = None,
    tool: Annotated[Tool | None, typer.Option(help="By default nsys, or else cupti.")] = None,
    kernels: Annotated[
        int | None,
        typer.Option(min=0, help="Kernels for ncu to examine, in a second run: 3; a program's 0."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="Rows of each table.")] = 12,
    keep_warm_up: Annotated[
        bool, typer.Option("--keep-warm-up", help="Count a program from its first kernel.")
    ] = False,
    out: OutOption = None,
    inputs: InputsOption = None,
    as_json: JsonOption = False,
) -> int:
    """Show where GPU time goes, by line. For a whole program: stitch profile -- python FILE ARGS"""
    program = context.meta.get("program")
    if program and (target or capture):
        raise _usage("Give a module, a capture or a program after --, but no program with those.")
    if not (program or target or capture):
        raise _usage("Give a module (FILE or FILE:Class), or a program after --.")
    _check_output("--html", html, (".html", ".htm"))
    _check_output(
        "--save", save, (".sqlite",) if capture or tool == Tool.cupti else (".sqlite", RAW_CAPTURE)
    )
    if capture and save and save.resolve() == capture.resolve():
        raise _usage("--save would replace the capture that --from reads. Name another file.")
    options = Profiling(
        capture=str(capture.absolute()) if capture else None,
        save=str(save.absolute()) if save else None,
        tool=tool.value if tool else None,
        kernels=(0 if program else Profiling.kernels) if kernels is None else kernels,
        keep_warm_up=keep_warm_up,
    )
    if program:
        from stitch_agents.profiling.programs import profile_program

        result = profile_program(
            program, options, lambda stage: print(f"{stage}...", file=sys.stderr), as_json
        )
    elif capture:
        result = _read([target, candidate], options)
    else:
        assert target
        result = do(make_job(options, target, inputs, out, None, candidate))
    if html and result.profile:
        result = _write_page(result, html)
    if as_json:
        print(json.dumps(result.to_json() | {"correct": None}))  # a profile judges nothing
    else:
        hotspots.show(result, top)
    return result.status


def register(app: typer.Typer) -> None:
    app.command(cls=CommandWithProgram)(profile)
