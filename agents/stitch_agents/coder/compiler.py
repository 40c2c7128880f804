"""The built-in Coder: has the compiler write the pair, and saves it without losing anything."""

from contextlib import suppress
from pathlib import Path

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.jobs.files import edited_files, fingerprint, keep_copy
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.state import State
from stitch_compiler.emit.generated_module import emit
from stitch_compiler.emit.wrapper import relative
from stitch_compiler.errors import CaptureError
from stitch_compiler.plan import Plan
from stitch_runtime import support


def wrapper_path(state: State, model: ModelUnderTest) -> Path:
    source = model.target.path
    name = source.stem if model.name == "Model" else f"{source.stem}_{model.name}"
    return Path(state.job.out or source.parent) / f"{name}_cuda.py"


def check_unchanged(state: State, *paths: Path) -> None:
    """Raises if a file has changed since the job first saw it. These count as seen from now."""
    for path in paths:
        state.job.seen.setdefault(str(path.resolve()), fingerprint(path))
    for file, was in state.job.seen.items():
        if fingerprint(Path(file)) != was:
            message = f"{Path(file).name} changed while the job ran, so nothing more was written."
            raise JobError.of(Status.UNDECIDED, "changed-meanwhile", message, file)


def write_unless_changed(state: State, files: dict[Path, bytes]) -> None:
    """All of them or none. The job's own writes do not count as changes."""
    check_unchanged(state)
    before = {path: path.read_bytes() if path.is_file() else None for path in files}
    support.write_atomically(files)
    state.replaced = before | state.replaced
    state.job.seen.update({str(path.resolve()): fingerprint(data) for path, data in files.items()})


def take_back(state: State) -> None:
    """Put back what the job replaced, unless someone has changed its files since."""
    with suppress(JobError, OSError):
        check_unchanged(state)
        support.write_atomically({p: was for p, was in state.replaced.items() if was is not None})
        for path in (path for path, was in state.replaced.items() if was is None):
            path.unlink()
        state.files = None


def check_may_write(state: State, wrapper: Path) -> None:
    check_unchanged(state, wrapper, wrapper.with_suffix(".cu"))
    if not state.job.force and (edited := edited_files(wrapper)):
        message = (
            f"{edited[0].name} has hand edits, which stitching again would replace. "
            "Pass --force to go ahead and keep a copy, or --out to write elsewhere."
        )
        raise JobError.of(Status.BAD_INPUT, "hand-edited", message, edited[0])


def _part_of(model: ModelUnderTest, wrapper: Path) -> tuple[str, ...]:
    if model.part_of is None:
        return ()
    return (relative(model.part_of[0], wrapper.parent), *model.part_of[1:])


def write_module(state: State, model: ModelUnderTest, plan: Plan, wrapper: Path) -> None:
    state.report("Writing CUDA")
    try:
        text = emit(plan, model.home, model.name, wrapper, _part_of(model, wrapper))
    except CaptureError as error:
        where = (model.target.file, model.line)
        raise JobError.of(Status.BAD_INPUT, "cannot-capture", str(error), *where) from error
    cuda = wrapper.with_suffix(".cu")
    check_may_write(state, wrapper)  # again: someone may have edited it since the job began
    try:
        for path in edited_files(wrapper):
            message = f"Your edits are kept in {keep_copy(path).name}."
            state.findings.append(Finding("edits-kept", "info", message, str(path), 1))
        support.install(wrapper.parent)
        write_unless_changed(state, {cuda: text.cuda.encode(), wrapper: text.module.encode()})
    except OSError as error:
        message = f"The pair cannot be written to {wrapper.parent}: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, model.target.file) from error
    state.files = {"module": str(wrapper), "cuda": str(cuda)}
