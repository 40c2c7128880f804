"""Stitches a module that is already in memory, through the same job as `stitch run`."""

import inspect
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from stitch_agents.jobs import Job, Precision, Run, Serving, Settings, Target
from stitch_agents.jobs.workers.pool import Pool
from stitch_compiler.frontends.origins import is_library_file
from stitch_runtime.errors import StitchError
from stitch_runtime.importing import import_file
from stitch_runtime.requirements import autocast_state

M = TypeVar("M", bound=torch.nn.Module)
_INSIDE = "STITCH_LIVE_JOB"


def restore(saved: str, script: str) -> Any:
    """In a worker: the caller's own module and arguments. Its `__main__` is the file `script`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "__main__" or module.startswith("_stitch_source_"):
                module = import_file(Path(script)).__name__
            return super().find_class(module, name)

    reader = SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
    return torch.load(saved, pickle_module=reader, weights_only=False)


def _home(kind: type, out: Path) -> Path:
    """A file that the class can be imported from. An installed one gets a file of one line."""
    try:
        file = inspect.getfile(kind)
    except (TypeError, OSError):
        file = ""
    if not Path(file).is_file() or "." in kind.__qualname__:
        raise StitchError(f"{kind.__qualname__} must be defined at the top level of a file.")
    if not is_library_file(file):
        return Path(file).resolve()
    out.mkdir(parents=True, exist_ok=True)
    line = f"from {kind.__module__} import {kind.__name__}  # noqa: F401\n"
    (path := out / f"{kind.__module__.replace('.', '_')}_{kind.__name__}.py").write_text(line)
    return path


def stitch(
    module: M,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    precision: Precision = "match",
    dynamic: Sequence[str] = (),
) -> M:
    """Write and verify a pair for `module` in the folder `out`, and make `module` run it.

    It is stitched for its present mode and the present autocast state. Unless the verdict is
    correct, this raises `StitchError` with the findings, and leaves the module as it was.
    """
    if os.environ.get(_INSIDE):
        raise StitchError(
            'Call stitch() under `if __name__ == "__main__":`, as its file is imported.'
        )
    kind, folder = type(module), Path(out).resolve()
    source = _home(kind, folder)
    autocast = autocast_state("cuda") or autocast_state("cpu")
    serving = Serving(module.training, autocast[1] if autocast else None)
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch, Pool() as pool:
        saved, inputs = Path(scratch, "example.pt"), Path(scratch, "stitch_live_example.py")
        arguments = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        try:
            torch.save((module, arguments, dict(kwargs or {})), saved)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            message = f"{kind.__name__} cannot be copied to a worker ({error}). Use `stitch run`."
            raise StitchError(message) from error
        inputs.write_text(
            "from stitch_agents.live import restore\n\n\n"
            f"def example():\n    return restore({str(saved)!r}, {str(source)!r})\n"
        )
        environment = {_INSIDE: "1"}
        settings = Settings(
            Target(str(inputs), "example"), environment=environment, dynamic=[*dynamic]
        )
        target = Target(str(source), kind.__name__)
        job = Job(
            Run(requires_axes=True),
            target,
            str(Path.cwd()),
            settings,
            out=str(folder),
            precision=precision,
            serving=serving,
        )
        result = pool.start(job).wait()
    if not (result.correct and result.files):
        lines = (
            f"{f.file}:{f.line}: {f.message}" if f.file else f.message for f in result.findings
        )
        raise StitchError("\n".join([f"{kind.__name__} was not stitched.", *lines]))
    wrapper = Path(result.files["module"])
    sys.modules.pop(import_file(wrapper).__name__)  # it may be that of an earlier call
    module.__class__ = getattr(import_file(wrapper), kind.__name__)
    return module
