"""Refuses a language model's edit that calls anything but CUDA, before any of it runs."""

import re
import tempfile
from pathlib import Path

from stitch_agents.coder.edits import screen
from stitch_agents.jobs import JobError, Status
from stitch_agents.models.context import Context
from stitch_agents.verifier.generated import Building, GeneratedModule, reuse_for
from stitch_runtime import build
from stitch_runtime.build.toolchain import output_of
from stitch_runtime.generated import target_of


def _symbols(compiled: Path, kind: str) -> set[str]:
    listing = output_of("nm", kind, "--extern-only", "--demangle", compiled)
    return set(re.findall(r"^[0-9a-f ]+? \w (.+)", listing, re.MULTILINE))


def _undefined(context: Context, cuda: Path) -> set[str]:
    objects = build.compile_unit(cuda.resolve(), target_of(context.device), reuse_for(context))
    needed = [_symbols(compiled, "--undefined-only") for compiled in objects]
    # Every part of a program calls something, so an empty list means that nm did not run.
    if not all(needed):
        message = "A model's code cannot be screened without nm. Run: sudo apt-get install binutils"
        raise JobError.of(Status.UNDECIDED, "missing-tool", message)
    own = (_symbols(compiled, "--defined-only") for compiled in objects)
    return set().union(*needed).difference(*own)


def screen_symbols(context: Context, generated: GeneratedModule, trusted_cuda: str) -> None:
    """What the user's own text needs already, the edit may use too."""
    Building(generated.cuda, context).library()
    foreign = screen.foreign_symbols(_undefined(context, generated.cuda), not context.on_gpu)
    if foreign:
        with tempfile.NamedTemporaryFile(
            "w", suffix=".cu", dir=generated.cuda.parent, errors="replace"
        ) as file:
            print(trusted_cuda, file=file, flush=True)
            own = _undefined(context, Path(file.name))
        foreign = [name for name in foreign if name not in own]
    if foreign:
        message = (
            f"The code needs {', '.join(foreign[:5])}. Host code may only size and launch GPU work."
        )
        raise JobError.of(Status.WRONG, "forbidden-call", message, generated.cuda)
