"""The built-in Coder: has the compiler write the pair, and saves it without losing anything."""

import itertools
import shutil
from pathlib import Path

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.state import State
from stitch_agents.subject import Subject
from stitch_compiler.emit.pair import emit
from stitch_compiler.errors import CaptureError
from stitch_compiler.plan import Plan
from stitch_runtime import support
from stitch_runtime.errors import StitchError
from stitch_runtime.record import read_record, text_hash


def wrapper_path(state: State, subject: Subject) -> Path:
    source = subject.target.path
    name = source.stem if subject.name == "Model" else f"{source.stem}_{subject.name}"
    return Path(state.job.out or source.parent) / f"{name}_cuda.py"


def edited_files(wrapper: Path) -> list[Path]:
    """Those of the pair's files that exist and are not what Stitch wrote."""
    try:
        record = read_record(wrapper)
    except StitchError:
        record = None
    hashes = record.generated if record else {}
    return [
        path
        for key, path in (("cuda", wrapper.with_suffix(".cu")), ("module", wrapper))
        if path.exists() and text_hash(path.read_text("utf-8", "replace")) != hashes.get(key)
    ]


def check_may_write(state: State, wrapper: Path) -> None:
    if not state.job.force and (edited := edited_files(wrapper)):
        message = (
            f"{edited[0].name} has hand edits, which stitching again would replace. "
            "Pass --force to go ahead and keep a copy, or --out to write elsewhere."
        )
        raise JobError.of(Status.BAD_INPUT, "hand-edited", message, edited[0])


def _keep_copy(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def write_pair(state: State, subject: Subject, plan: Plan, wrapper: Path) -> None:
    state.report("Writing CUDA")
    try:
        text = emit(plan, subject.target.path, subject.name, wrapper)
    except CaptureError as error:
        where = (subject.target.file, subject.line)
        raise JobError.of(Status.BAD_INPUT, "cannot-capture", str(error), *where) from error
    cuda = wrapper.with_suffix(".cu")
    check_may_write(state, wrapper)  # again: someone may have edited it since the job began
    try:
        for path in edited_files(wrapper):
            message = f"Your edits are kept in {_keep_copy(path).name}."
            state.findings.append(Finding("edits-kept", "info", message, str(path), 1))
        support.install(wrapper.parent)
        support.write_atomically({cuda: text.cuda.encode(), wrapper: text.module.encode()})
    except OSError as error:
        message = f"The pair cannot be written to {wrapper.parent}: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, subject.target.file) from error
    state.files = {"module": str(wrapper), "cuda": str(cuda)}
