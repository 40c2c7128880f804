"""The `stitch` command."""

import importlib
import json
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from enum import StrEnum
from functools import partial
from importlib import metadata
from typing import Annotated

import typer

from stitch_agents.jobs import Finding, Job, JobError, Result, Run, Serving, Status, Verify
from stitch_agents.jobs.settings import read_settings
from stitch_server import commands, terminal
from stitch_server.commands.common import (
    CommandWithProgram,
    InputsOption,
    JsonOption,
    OutOption,
    PrecisionOption,
    SeedOption,
    TargetArgument,
    do,
    finish,
    make_job,
)
from stitch_server.doctor import examine
from stitch_server.mcp.command import mcp

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Narrow(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"


SubmoduleOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATTERN", help="Only these parts: a path such as 'layers.*', or a class."
    ),
]
TrainingOption = Annotated[
    bool, typer.Option("--training", help="For training mode, still without gradients.")
]
AutocastOption = Annotated[Narrow | None, typer.Option(help="For calls under this autocast.")]


def _serving(submodule: str | None, training: bool, autocast: Narrow | None) -> Serving:
    return Serving(training, autocast.value if autocast else None, submodule)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"stitch {metadata.version('stitch-ls')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Rewrite a PyTorch module as verified CUDA."""


def _record(job: Job, program: Sequence[str], quiet: bool) -> tuple[Job, list[Finding]]:
    """The job on the calls that the program makes."""
    from stitch_agents.profiling.programs import run_in_terminal
    from stitch_agents.recording.running import keep, record

    recording, status = record(job.target, program, partial(run_in_terminal, quiet=quiet))
    notes, given = keep(job.target, recording, status), job.serving
    serving = replace(
        given,
        training=given.training or recording.training,
        autocast=given.autocast or recording.autocast,
    )
    settings = replace(job.settings, inputs=read_settings(job.target).inputs)
    return replace(job, settings=settings, serving=serving), notes


@app.command(cls=CommandWithProgram)
def run(
    context: typer.Context,
    target: TargetArgument,
    out: OutOption = None,
    precision: PrecisionOption = None,
    inputs: InputsOption = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Replace hand edits that cannot be carried over, and keep a copy."
        ),
    ] = False,
    submodule: SubmoduleOption = None,
    dynamic: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ARGUMENT:AXIS", help="A further size to set at run time. Repeatable."
        ),
    ] = None,
    training: TrainingOption = False,
    autocast: AutocastOption = None,
    kernelbench: Annotated[
        bool,
        typer.Option(
            "--kernelbench", help="Also write KernelBench's one file. Implies --training."
        ),
    ] = False,
    seed: SeedOption = None,
    as_json: JsonOption = False,
) -> int:
    """Write NAME_cuda.cu and NAME_cuda.py for a module, then verify and time them.

    To take its inputs from a real run: stitch run FILE:Class -- python SCRIPT ARGS
    """
    request = Run(force, kernelbench, requires_axes=bool(dynamic))
    job = make_job(request, target, inputs, out, precision)
    job = replace(job, seed=seed, serving=_serving(submodule, training or kernelbench, autocast))
    if dynamic:
        job = replace(job, settings=replace(job.settings, dynamic=dynamic))
    notes: list[Finding] = []
    if (program := context.meta.get("program")) is not None:
        if inputs or not (program and job.target.name):
            message = "To record, name FILE:Class, a command after `--`, and no --inputs."
            raise JobError.of(Status.BAD_INPUT, "usage", message)
        job, notes = _record(job, program, quiet=as_json)
    return finish(do(job).noting(*notes), as_json)


@app.command()
def verify(
    target: TargetArgument,
    candidate: Annotated[
        str | None,
        typer.Argument(
            help="FILE or FILE:Class with the same constructor. By default, the generated module."
        ),
    ] = None,
    out: OutOption = None,
    precision: PrecisionOption = None,
    inputs: InputsOption = None,
    submodule: SubmoduleOption = None,
    training: TrainingOption = False,
    autocast: AutocastOption = None,
    seed: SeedOption = None,
    sanitize: Annotated[
        bool,
        typer.Option("--sanitize", help="Also run compute-sanitizer's memcheck and racecheck."),
    ] = False,
    sandbox: Annotated[
        bool, typer.Option("--sandbox", help="Run the candidate without network or write access.")
    ] = False,
    as_json: JsonOption = False,
) -> int:
    """Check the generated module as it is on disk, or any other candidate, against the module."""
    job = make_job(Verify(sanitize), target, inputs, out, precision, candidate)
    job = replace(job, seed=seed, sandbox=sandbox, serving=_serving(submodule, training, autocast))
    return finish(do(job), as_json)


@app.command()
def serve(
    _: Annotated[bool, typer.Option("--stdio", help="Accepted for clients that pass it.")] = True,
) -> int:
    """Run the language server, on stdin and stdout."""
    from stitch_server.lsp.server import serve_stdio

    serve_stdio()
    return 0


@app.command()
def doctor(as_json: JsonOption = False) -> int:
    """Say what is installed, what is missing, and how to mend it."""
    checks = examine()
    findings = tuple(check.finding() for check in checks if not check.ok)
    is_broken = any(finding.severity == "error" for finding in findings)
    status = Status.UNDECIDED if is_broken else Status.CORRECT
    if as_json:
        has_gpu = any(check.name == "driver" and check.ok for check in checks)
        result = Result(status, findings, "cuda" if has_gpu else "host").to_json()
        print(json.dumps(result | {"correct": None, "checks": list(map(asdict, checks))}))
    else:
        terminal.show_checks(checks)
    return status


app.command()(mcp)
for _found in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    if _register := getattr(importlib.import_module(_found.name), "register", None):
        _register(app)


def invoke(arguments: Sequence[str]) -> int:
    """The exit status. Bad usage is a result like any other, so `--json` covers it too."""
    try:
        return int(
            app(list(arguments) or ["--help"], prog_name="stitch", standalone_mode=False) or 0
        )
    except typer.Abort:
        return 130
    except JobError as error:
        return finish(Result(error.status, error.findings), "--json" in arguments)
    except typer.TyperException as error:
        finding = Finding("usage", "error", f"{error.format_message()} See: stitch --help")
        return finish(Result(Status.BAD_INPUT, (finding,)), "--json" in arguments)
    except Exception as error:
        failure = JobError.unforeseen(error)
        return finish(Result(failure.status, failure.findings), "--json" in arguments)


def main() -> None:
    sys.exit(invoke(sys.argv[1:]))
