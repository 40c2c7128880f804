"""Refuses a language model's edit that calls anything but CUDA, before any of it runs."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stitch_agents.coder.edits import screen
from stitch_agents.jobs import JobError, Status
from stitch_agents.models.context import Context
from stitch_agents.verifier.generated import Building, GeneratedModule, quickest_reuse, reuse_for
from stitch_runtime import build
from stitch_runtime.build.toolchain import output_of
from stitch_runtime.errors import BuildError
from stitch_runtime.generated import target_of


def _symbols(objects: list[Path], kind: str) -> set[str]:
    listing = output_of("nm", kind, "--extern-only", "--demangle", *objects)
    return set(re.findall(r"^[0-9a-f ]+? \w (.+)", listing, re.MULTILINE))


def _undefined(context: Context, cuda: Path, reuse: build.Reuse) -> set[str]:
    objects = build.compile_unit(cuda.resolve(), target_of(context.device), reuse)
    # Every program calls something, so an empty list means that nm did not run.
    if not (needed := _symbols(objects, "--undefined-only")):
        message = "A model's code cannot be screened without nm. Run: sudo apt-get install binutils"
        raise JobError.of(Status.UNDECIDED, "missing-tool", message)
    return needed - _symbols(objects, "--defined-only")


@contextmanager
def screening(context: Context, generated: GeneratedModule, trusted_cuda: str) -> Iterator[None]:
    """Around the check. If that ran a quicker build, the full one is screened after it too."""
    Building(generated.cuda, context).library()
    _screen(context, generated, trusted_cuda, quickest_reuse(context))
    yield
    if (reuse := reuse_for(context)) != quickest_reuse(context):
        with suppress(BuildError):  # which the check has reported
            _screen(context, generated, trusted_cuda, reuse)


def _screen(
    context: Context, generated: GeneratedModule, trusted_cuda: str, reuse: build.Reuse
) -> None:
    """What the user's own text needs already, the edit may use too."""
    needed = _undefined(context, generated.cuda, reuse)
    foreign = screen.foreign_symbols(needed, not context.on_gpu)
    if foreign:
        with tempfile.NamedTemporaryFile(
            "w", suffix=".cu", dir=generated.cuda.parent, errors="replace"
        ) as file:
            print(trusted_cuda, file=file, flush=True)
            own = _undefined(context, Path(file.name), reuse)
        foreign = [name for name in foreign if name not in own]
    if foreign:
        message = (
            f"The code needs {', '.join(foreign[:5])}. Host code may only size and launch GPU work."
        )
        raise JobError.of(Status.WRONG, "forbidden-call", message, generated.cuda)
