"""Stitches a module that is already in memory: from an example, or from its own calls."""

import inspect
import itertools
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from stitch_agents.coder.compiler import wrapper_name
from stitch_agents.jobs import Job, Precision, Run, Serving, Settings, Target
from stitch_agents.jobs.workers.pool import Pool
from stitch_agents.serving.backend import COMPILED
from stitch_agents.serving.calls import serve, stop_serving, summary_of
from stitch_agents.serving.decoding import look_ahead
from stitch_agents.serving.store import Options, warm
from stitch_agents.serving.summary import Summary
from stitch_compiler.frontends.origins import is_library_file
from stitch_runtime.errors import NotCompiledError, StitchError
from stitch_runtime.generated import GeneratedClass
from stitch_runtime.importing import forget, import_file
from stitch_runtime.record import read_record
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
        raise StitchError(
            f"{kind.__qualname__} must be defined at the top level of a file. "
            "stitch(module), with no example, takes any class."
        )
    if not is_library_file(file):
        return Path(file).resolve()
    out.mkdir(parents=True, exist_ok=True)
    line = f"from {kind.__module__} import {kind.__name__}  # noqa: F401\n"
    (path := out / f"{kind.__module__.replace('.', '_')}_{kind.__name__}.py").write_text(line)
    return path


@contextmanager
def _as_original(module: torch.nn.Module) -> Iterator[type[torch.nn.Module]]:
    """A module that was stitched before is stitched again from its original class."""
    kind, binding = type(module), vars(module).pop("_stitch", None)
    generated = vars(kind.__mro__[1]).get("_stitch_class")
    module.__class__ = generated.original if generated else kind
    try:
        yield type(module)
    finally:
        module.__class__ = kind
        vars(module).update({"_stitch": binding} if binding else {})


def _free_name(module: torch.nn.Module, source: Path, folder: Path) -> str:
    """Two modules of one class, such as `nn.Sequential`, must not replace each other's files."""

    def is_anothers(name: str) -> bool:
        record = read_record(folder / name)
        if record is None or record.changed_sources(folder):  # an edit has outdated it
            return False
        return GeneratedClass(folder / name, record, type(module)).misfit(module) is not None

    names = (wrapper_name(source, type(module).__name__, n) for n in itertools.count(1))
    return next(itertools.filterfalse(is_anothers, names))


def _check_same(generated: GeneratedClass, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    """The worker imported the module's code afresh, without what the caller has set since."""
    try:
        with torch.no_grad():
            refusal = generated.judge(module, generated.call(args, kwargs)).refusal
    except NotCompiledError as error:
        refusal = str(error)
    if refusal:
        raise StitchError(
            f"{type(module).__name__} was not stitched. It differs from its copy in a new process, "
            f"so that here {refusal}. Keep each setting that forward reads in the module itself, "
            "or set it where its file is imported."
        )


def stitch(
    module: M,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    precision: Precision = "match",
    dynamic: Sequence[str] = (),
) -> M:
    """Make `module` run verified CUDA programs, whose files go to the folder `out`.

    Without an example, each new signature is compiled and verified when it is first called.

    With one, the module is stitched now, for its present mode and autocast state. Unless the
    verdict is correct, this raises `StitchError` with the findings, and leaves it as it was.
    """
    if os.environ.get(_INSIDE):
        raise StitchError(
            'Call stitch() under `if __name__ == "__main__":`, as its file is imported.'
        )
    if args is None and kwargs is None:
        serve(inner := _uncompiled(module), Options.of(out, precision))
        look_ahead(inner)
        if torch.cuda.is_initialized():
            warm()
        if inner is not module:  # its compiler would go straight to the original's `forward`
            module.forward = inner.__call__
    elif out is None:
        raise StitchError("With an example, stitch() needs a folder as out=. Or give neither.")
    else:
        arguments = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
        _stitch_now(_uncompiled(module), arguments, dict(kwargs or {}), out, precision, dynamic)
    return module


def summary(module: torch.nn.Module | None = None) -> Summary:
    """What ran in CUDA since `stitch(module)`. Without one, of `torch.compile`'s backend."""
    return COMPILED if module is None else summary_of(_uncompiled(module))


def _uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    is_compiled = isinstance(module, torch._dynamo.OptimizedModule)
    return module.get_submodule("_orig_mod") if is_compiled else module


def _stitch_now(
    module: torch.nn.Module,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    out: str | os.PathLike[str],
    precision: Precision,
    dynamic: Sequence[str],
) -> None:
    with _as_original(module) as kind:
        wrapper = _run_job(module, arguments, keywords, Path(out).resolve(), precision, dynamic)
        forget(wrapper)  # it may be that of an earlier call
        stitched = getattr(import_file(wrapper), kind.__name__)
        _check_same(stitched._stitch_class, module, arguments, keywords)
    # From the cache, and now, since a later call may replace the files.
    stitched._stitch_class.library(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    vars(module).pop("_stitch", None)
    module.__class__ = stitched
    stop_serving(module)


def _run_job(
    module: torch.nn.Module,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    folder: Path,
    precision: Precision,
    dynamic: Sequence[str],
) -> Path:
    """Returns the wrapper."""
    kind = type(module)
    source = _home(kind, folder)
    autocast = autocast_state("cuda") or autocast_state("cpu")
    serving = Serving(module.training, autocast[1] if autocast else None)
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch, Pool() as pool:
        saved, inputs = Path(scratch, "example.pt"), Path(scratch, "stitch_live_example.py")
        try:
            torch.save((module, arguments, keywords), saved)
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
            Run(wrapper_name=_free_name(module, source, folder), requires_axes=True),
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
    return Path(result.files["module"])
