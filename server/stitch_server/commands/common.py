"""What the commands share: options, making a job from them, and printing its result."""

import json
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stitch_agents.jobs import Job, JobError, Request, Result, Status, Target
from stitch_agents.jobs.settings import read_settings
from stitch_agents.jobs.workers.pool import Pool
from stitch_server import terminal


class Mode(StrEnum):
    match = "match"
    fast = "fast"


class CommandWithProgram(TyperCommand):
    """Keeps what follows `--` apart, where the parser would take it for a target."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            args, ctx.meta["program"] = args[:split], args[split + 1 :]
        return super().parse_args(ctx, args)


TargetArgument = Annotated[
    str, typer.Argument(metavar="TARGET", help="FILE or FILE:Class: the PyTorch module.")
]
InputsOption = Annotated[
    str | None,
    typer.Option(metavar="FILE:FUNCTION", help="A function that returns (module, args[, kwargs])."),
]
OutOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The generated module's folder, if not beside the source."),
]
PrecisionOption = Annotated[
    Mode | None, typer.Option(help="As exact as PyTorch (match), or as bfloat16 autocast (fast).")
]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**32, help="Repeat an earlier check.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def make_job(
    request: Request,
    target: str,
    inputs: str | None = None,
    out: Path | None = None,
    precision: Mode | None = None,
    candidate: str | None = None,
) -> Job:
    """Raises `JobError` for a bad target or setting."""
    parsed = Target.parse(target)
    settings = read_settings(parsed)
    if inputs:
        settings = replace(settings, inputs=Target.parse(inputs))
    if settings.inputs and not settings.inputs.name:
        raise JobError.of(Status.BAD_INPUT, "usage", "--inputs takes FILE:FUNCTION.")
    return Job(
        request,
        parsed,
        str(Path.cwd()),
        settings,
        candidate=Target.parse(candidate) if candidate else None,
        out=str(out.resolve()) if out else None,
        precision=precision.value if precision else None,
    )


def do(job: Job) -> Result:
    with Pool() as pool, terminal.showing_progress() as progress:
        return pool.start(job).wait(progress)


def finish(result: Result, as_json: bool) -> int:
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        terminal.show_result(result)
    return result.status
