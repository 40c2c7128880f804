"""The built-in Coder: the compiler writes a draft, where none of the user's code can import it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stitch_agents.jobs import Job, JobError, Precision, Run, Status
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import ModelUnderTest
from stitch_compiler.emit.generated_module import emit
from stitch_compiler.emit.wrapper import relative
from stitch_compiler.errors import CaptureError
from stitch_compiler.plan import Plan
from stitch_runtime import support
from stitch_runtime.record import read_record


@dataclass(frozen=True)
class Draft:
    """A generated module that has not passed yet."""

    wrapper: Path
    precision: Precision

    @property
    def cuda(self) -> Path:
        return self.wrapper.with_suffix(".cu")


def wrapper_name(source: Path, class_name: str, number: int = 1) -> str:
    stem = source.stem if class_name == "Model" else f"{source.stem}_{class_name}"
    return f"{stem}_cuda.py" if number == 1 else f"{stem}_{number}_cuda.py"


def wrapper_path(job: Job, model: ModelUnderTest) -> Path:
    source = model.target.path
    given = job.request.wrapper_name if isinstance(job.request, Run) else None
    return Path(job.out or source.parent) / (given or wrapper_name(source, model.name))


def link_into(drafts: Path, home: Path, names: Iterable[str]) -> None:
    """A draft finds the user's files by the relative paths that it will use from `home`."""
    for name in names:
        link, file = (Path(os.path.normpath(folder / name)) for folder in (drafts, home))
        if file.is_file() and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


class CompilerCoder:
    """Drafts lie at their own absolute path below `scratch`, so that the bytes which are verified
    are those that get published."""

    def __init__(self, context: Context, model: ModelUnderTest, scratch: Path) -> None:
        self._context, self._model = context, model
        self._wrapper = wrapper_path(context.job, model)
        self._home = self._wrapper.parent.resolve()
        self._folder = scratch.resolve() / self._home.relative_to("/")
        self.latest: Draft | None = None

    def write(self, plan: Plan) -> Draft:
        self._context.report("Writing CUDA")
        model, part_of = self._model, self._model.part_of
        parent = (relative(part_of[0], self._home), *part_of[1:]) if part_of else ()
        try:
            text = emit(plan, model.home, model.name, self._wrapper, parent)
        except CaptureError as error:
            where = (model.target.file, model.line)
            raise JobError.of(Status.BAD_INPUT, "cannot-capture", str(error), *where) from error
        draft = Draft(self._folder / self._wrapper.name, plan.options.precision)
        support.install(self._folder)
        draft.cuda.write_bytes(text.cuda.encode())
        draft.wrapper.write_bytes(text.module.encode())
        record = read_record(draft.wrapper)
        assert record is not None
        names = {record.original[0], *record.sources, *record.part_of[:1]}
        link_into(self._folder, self._home, names)
        self.latest = draft
        return draft
