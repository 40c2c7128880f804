"""`stitch build`. Unless it writes a bundle, it needs neither a worker nor torch."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stitch_agents.jobs import Bundle, Finding, Job, JobError, Result, Status, Target
from stitch_agents.verifier.compiler_output import compiler_findings
from stitch_runtime.build import build_ahead
from stitch_runtime.build.toolchain import UNSUPPORTED_ARCH
from stitch_runtime.errors import BuildError, MissingToolError, StitchError
from stitch_runtime.record import read_record
from stitch_runtime.support import finish_writes
from stitch_server import terminal
from stitch_server.commands.common import InputsOption, JsonOption, do, finish, make_job


def _program(given: Path) -> Path:
    """The `.cu` file of the generated module that `given` is either half of."""
    finish_writes(given.parent)
    if given.suffix == ".cu":
        return given
    try:
        record = read_record(given)
    except StitchError as error:
        raise JobError.of(Status.BAD_INPUT, "bad-pair", str(error), given) from error
    if record is None or not (cuda := given.parent / record.cuda).is_file():
        message = f"{given.name} is no generated module. Name the NAME_cuda.py that `run` wrote."
        raise JobError.of(Status.BAD_INPUT, "no-pair", message, given)
    return cuda


def _build(cuda: Path, arch: str) -> Path:
    try:
        return build_ahead(cuda, arch)
    except BuildError as error:
        whole = Finding("build-error", "error", str(error).strip()[-2000:], str(cuda), 1)
        raise JobError(Status.WRONG, *(compiler_findings(error.log, cuda) or [whole])) from error
    except StitchError as error:
        if UNSUPPORTED_ARCH in str(error):
            raise JobError.of(Status.BAD_INPUT, "usage", str(error)) from error
        code = "missing-tool" if isinstance(error, MissingToolError) else "not-built"
        raise JobError.of(Status.UNDECIDED, code, str(error), cuda) from error
    except OSError as error:
        message = f"The library cannot be written to {cuda.parent}: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, cuda) from error


def _bundle_job(wrapper: Path, folder: Path, inputs: str | None) -> Job:
    record = read_record(wrapper)
    if record is None or record.part_of or not record.original[0].endswith(".py"):
        message = "--bundle takes the NAME_cuda.py of a whole module that is defined in a file."
        raise JobError.of(Status.BAD_INPUT, "usage", message, wrapper)
    file, name = record.original
    request = Bundle(str(wrapper.resolve()), str(folder.resolve()), {})
    job = make_job(request, f"{wrapper.parent / file}:{name}", inputs)
    if job.settings.inputs is None:  # else the weights would be random
        message = "--bundle needs --inputs, a function that returns the module with its weights."
        raise JobError.of(Status.BAD_INPUT, "usage", message)
    return job


def build(
    module: Annotated[str, typer.Argument(metavar="MODULE", help="NAME_cuda.py or NAME_cuda.cu.")],
    arch: Annotated[
        list[str],
        typer.Option(metavar="sm_NN", help="The GPU to build for, such as sm_90. Repeatable."),
    ],
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the libraries and weights there, for C or C++."),
    ] = None,
    inputs: InputsOption = None,
    as_json: JsonOption = False,
) -> int:
    """Build a generated module ahead of time, so that it runs on a machine without nvcc."""
    for odd in (name for name in arch if not re.fullmatch(r"sm_\d{2,3}|host", name)):
        message = f"--arch takes a name such as sm_90, or host, and not {odd!r}."
        raise JobError.of(Status.BAD_INPUT, "usage", message)
    given = Target.parse(module).path
    cuda, files = _program(given), {}
    job = _bundle_job(given.with_suffix(".py"), bundle, inputs) if bundle else None
    with terminal.showing_progress() as progress:
        for name in arch:
            progress(f"Building for {name}")
            files[name] = str(_build(cuda, name))
    if job and isinstance(job.request, Bundle):
        result = do(replace(job, request=replace(job.request, libraries=files)))
        if not result.correct:
            return finish(result, as_json)
        files |= result.files or {}
    if as_json:
        print(json.dumps(Result(Status.CORRECT, files=files).to_json() | {"correct": None}))
    else:
        terminal.show_written(files.values())
    return Status.CORRECT


def register(app: typer.Typer) -> None:
    app.command()(build)
