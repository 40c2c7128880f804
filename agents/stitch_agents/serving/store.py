"""Finds the verified program for a graph, or has a worker make it."""

import atexit
import gc
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import torch
from filelock import FileLock

from stitch_agents.coder.compiler import wrapper_name
from stitch_agents.jobs import Finding, Job, Precision, Run, Serving, Settings, Target, Verify
from stitch_agents.jobs.versions import code_version
from stitch_agents.jobs.workers.pool import Pool
from stitch_agents.serving.handover import Calls, has_room, offering
from stitch_agents.serving.summary import thread
from stitch_compiler.frontends.dynamo import Standalone
from stitch_runtime import build, support
from stitch_runtime import cache as disk
from stitch_runtime.errors import NotCompiledError, StitchError
from stitch_runtime.generated import target_of
from stitch_runtime.importing import forget, import_file
from stitch_runtime.requirements import autocast_state

_EXAMPLES = """\
from stitch_agents.serving.handover import take
from {module} import Model


def examples():
    weights, calls = take({saved!r})
    model = Model(weights)
    return [(model, call) for call in calls]
"""
LOOKUP_SECONDS = 1
"""A program that takes longer is being compiled."""
_large_job = threading.Lock()
_failures: dict[str, Finding] = {}
"""Why a program did not pass, by its verdict's key. Another process tries again."""
Suited = int | tuple[tuple[int, ...], ...]
"""The sizes that a program is for: the number of a range of batch sizes, or just these shapes."""


class SizesError(NotCompiledError):
    """A program for just the sizes of this call may yet serve it."""


@dataclass(frozen=True)
class Options:
    out: Path | None
    precision: Precision

    @staticmethod
    def of(out: str | os.PathLike[str] | None = None, precision: Precision = "match") -> "Options":
        if precision not in get_args(Precision):
            raise StitchError(f"precision is {precision!r}, and must be 'match' or 'fast'.")
        return Options(None if out is None else Path(out).resolve(), precision)


@cache
def _pool(process: int) -> Pool:
    """It stays warm, since one signature is soon followed by the next."""
    pool = Pool()
    atexit.register(lambda: pool.close() if os.getpid() == process else None)
    return pool


def warm() -> None:
    """A worker imports torch while Dynamo traces."""
    _pool(os.getpid()).warm()


@cache
def version() -> str:
    ours = code_version("stitch_agents", "stitch_compiler", "stitch_runtime")
    return disk.digest(ours, torch.__version__)


def _repeated(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % old)
    return tensor


class Stored:
    """A graph's source and its generated module, in the cache or in the user's folder."""

    def __init__(self, graph: Standalone, options: Options, sizes: Suited) -> None:
        self._graph, self._precision = graph, options.precision
        self._open_axes = [] if isinstance(sizes, tuple) else graph.open_axes
        autocast = autocast_state(graph.device.type)
        self._serving = Serving(autocast=autocast[1] if autocast else None)
        key = disk.digest(graph.source, options.precision, graph.forms, str((autocast, sizes)))
        self._folder = options.out or disk.folder("programs") / version()
        self._source = self._folder / f"graph_{key[:16]}.py"
        self._wrapper = self._folder / wrapper_name(self._source, "Model")
        self._is_tuned = not thread.is_generating
        """Timing kernels takes as long as all the rest, and a prefill runs once for a reply."""
        self._loaded = futures.Future[str]()
        self._is_under_way = threading.Event()

    def _write_source(self) -> None:
        """Not if it is there, since a folder that was shipped may be read-only."""
        source = self._graph.source
        if not (self._source.exists() and self._source.read_text("utf-8", "replace") == source):
            support.write_atomically({self._source: source.encode()})

    def _texts(self) -> list[bytes]:
        """Of the generated module's files, if it has been written."""
        cuda = self._wrapper.with_suffix(".cu")
        if not (self._wrapper.exists() and cuda.exists()):
            return []
        return [self._wrapper.read_bytes(), *build.read_sources(cuda).values()]

    def _verdict_key(self) -> str:
        """Whoever edits any file of the program has it verified again."""
        texts = self._texts()
        return disk.digest(version(), target_of(self._graph.device), self._source.name, *texts)

    def start(self, weights: Mapping[str, torch.Tensor], call: Sequence[torch.Tensor]) -> None:
        """If the program has yet to be verified, that is done on these tensors, in a thread."""
        calls = [[tensor.detach().clone() for tensor in call]]
        if self._open_axes and (shapes := self._graph.longer_shapes):
            calls.append([*map(_repeated, calls[0], shapes)])
        if self._graph.device.type == "cuda":
            torch.cuda.synchronize(self._graph.device)

        def work() -> None:
            try:
                self._loaded.set_result(self._verified(weights, calls))
            except BaseException as error:
                self._loaded.set_exception(error)
            self._is_under_way.set()

        threading.Thread(target=work, daemon=True).start()
        # Beside a thread that traces, each of its many system calls would wait 5 ms for the GIL.
        self._is_under_way.wait(LOOKUP_SECONDS)

    def _verified(self, weights: Mapping[str, torch.Tensor], calls: Calls) -> str:
        """The key of the files that passed."""
        with self._lock():
            self._write_source()
            if not (disk.folder("verdicts") / (key := self._verdict_key())).exists():
                if failure := _failures.get(key) or self._verify(weights, calls):
                    _failures[key] = failure
                    raise self._refusal(failure)
                (disk.folder("verdicts") / (key := self._verdict_key())).touch()
            return key

    def _lock(self) -> FileLock:
        return FileLock(disk.folder("locks") / self._source.stem)

    def wait(self) -> Any:
        """The generated class."""
        if not futures.wait([self._loaded], LOOKUP_SECONDS).done and gc.isenabled():
            gc.collect()  # Dynamo's garbage takes seconds, which would otherwise follow the wait
        try:
            key = self._loaded.result()
            with self._lock():
                if key != self._verdict_key():
                    raise NotCompiledError("its files have changed since they were verified")
                forget(self._wrapper)
                generated = import_file(self._wrapper).Model
                generated._stitch_class.library(self._graph.device)  # from the text that passed
        except NotCompiledError:
            raise
        except (OSError, StitchError) as error:
            raise NotCompiledError(f"its program cannot be stored or built ({error})") from error
        return generated

    def _verify(self, weights: Mapping[str, torch.Tensor], calls: Calls) -> Finding | None:
        """Why it did not pass, if it did not. The user's values leave with the scratch folder."""
        with ExitStack() as stack:
            if not has_room(weights, self._graph.device):
                stack.enter_context(_large_job)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="stitch-"))
            saved, inputs = Path(scratch, "examples.pt"), Path(scratch, "stitch_examples.py")
            stack.enter_context(offering(weights, calls, saved, self._graph.device))
            inputs.write_text(_EXAMPLES.format(module=self._source.stem, saved=str(saved)))
            job = Job(
                Verify() if self._texts() else Run(survey=False, timed=False, tuned=self._is_tuned),
                Target(str(self._source), "Model"),
                str(self._folder),
                Settings(Target(str(inputs), "examples"), dynamic=self._open_axes),
                precision=self._precision,
                serving=self._serving,
                keeps_lengths=True,
            )
            running = _pool(os.getpid()).start(job)
            self._is_under_way.set()
            result = running.wait()
        return None if result.correct else result.findings[0]

    def _refusal(self, failure: Finding) -> NotCompiledError:
        place = f"{failure.file}:{failure.line}: " if failure.file and failure.line else ""
        kind = (
            SizesError if failure.code == "cannot-capture" and self._open_axes else NotCompiledError
        )
        return kind(f"its program did not pass ({place}{failure.message.removesuffix('.')})")
