"""A generated module as a candidate: builds it, and finds its steps' lines."""

import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stitch_agents.jobs import Finding, JobError, Serving, Status
from stitch_agents.models.context import Context
from stitch_agents.verifier.compiler_output import compiler_findings
from stitch_runtime import build
from stitch_runtime.build.toolchain import DEFAULT_ARCH
from stitch_runtime.errors import BuildError, MissingToolError, StitchError
from stitch_runtime.generated import target_of
from stitch_runtime.record import Record, read_record
from stitch_runtime.source.definitions import read_source
from stitch_runtime.source.steps import outline

_LIBRARY_HEADERS = ("conv.cuh", "matmul.cuh")
_POLL_SECONDS = 0.05
_SPARE_CORES = 4


def reuse_for(context: Context) -> build.Reuse:
    """A kept worker sees many versions of one file. Without a GPU there may be few cores, too."""
    job = context.job
    return "kernels" if job.keep_seconds and context.on_gpu and not job.crowded else "parts"


def quickest_reuse(context: Context) -> build.Reuse:
    """For the library that a check runs."""
    return "host code" if reuse_for(context) == "kernels" else reuse_for(context)


@dataclass(frozen=True)
class GeneratedModule:
    wrapper: Path
    record: Record

    @staticmethod
    def at(wrapper: Path) -> "GeneratedModule | None":
        try:
            record = read_record(wrapper)
        except StitchError as error:
            raise JobError.of(Status.BAD_INPUT, "bad-pair", str(error), wrapper) from error
        generated = GeneratedModule(wrapper, record) if record else None
        if generated and not generated.cuda.is_file():
            message = f"{generated.cuda.name} is missing. `stitch run` writes it."
            raise JobError.of(Status.BAD_INPUT, "bad-pair", message, wrapper)
        return generated

    @property
    def cuda(self) -> Path:
        return self.wrapper.parent / self.record.cuda

    @property
    def calls_libraries(self) -> bool:
        """Whether there can be algorithms to choose among."""
        return any(path.name in _LIBRARY_HEADERS for path in build.read_sources(self.cuda))

    @property
    def chosen_in_pytorch(self) -> frozenset[str]:
        """The results of each top-k that it leaves to PyTorch."""
        steps = (step for step in self.record.fallbacks.values() if "topk" in step["operator"])
        return frozenset(name for step in steps for name in step["results"] if name)

    def serving(self, given: Serving) -> Serving:
        """The mode that it was stitched for, unless another is given."""
        served = self.record.served
        training = given.training or bool(served.get("training"))
        autocast = given.autocast or served.get("autocast", (None, None))[1]
        return replace(given, training=training, autocast=autocast)

    def line_of(self, step: str) -> int:
        """The line that adds this step to the program."""
        found = outline(read_source(self.cuda)).step(step)
        return found.site.line if found else 1

    def start_building(self, context: Context) -> None:
        """So that the compiler runs beside other work. `Building` finds the result in the cache.

        It is a process, as a thread would wait for the interpreter after every file that it read.
        """
        if context.job.crowded:
            return
        command = [sys.executable, "-P", "-m", build.__name__, str(self.cuda)]
        command += [target_of(context.device), reuse_for(context)]
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def build(self, context: Context) -> list[Finding]:
        (building := Building(self.cuda, context)).start_proof()
        return building.finish()


class Building:
    """The library to run, and beside it a proof that nvcc takes the whole text.

    They differ on the CPU, and where only the bodies of edited kernels are compiled at first.
    """

    def __init__(self, cuda: Path, context: Context) -> None:
        self._cuda, self._context, self._is_reported = cuda, context, False
        self._pool, self._reuse = ThreadPoolExecutor(), reuse_for(context)
        quickest = quickest_reuse(context)
        self._needed = self._pool.submit(build.build, cuda, target_of(context.device), quickest)
        self._proof: Future[Any] | None = None
        if context.on_gpu and quickest == self._reuse:
            self._proof = self._needed

    def use_spare_cores(self) -> None:
        """For the proof. Not at once, as its thread would hold up that of the library."""
        if len(os.sched_getaffinity(0)) >= _SPARE_CORES:
            self.start_proof()

    def start_proof(self) -> Future[Any]:
        """With few cores, it can wait until the candidate looks right: a wrong one needs none."""
        if self._proof is None:
            on_gpu = self._context.on_gpu  # where the library has shown that it links
            arch = target_of(self._context.device) if on_gpu else DEFAULT_ARCH
            prove: Callable[..., object] = build.compile_unit if on_gpu else build.build
            self._proof = self._pool.submit(prove, self._cuda, arch, self._reuse)
        return self._proof

    def _failure(self, error: BuildError) -> JobError:
        whole = Finding("build-error", "error", str(error).strip()[-2000:], str(self._cuda), 1)
        return JobError(Status.WRONG, *(compiler_findings(error.log, self._cuda) or [whole]))

    def _await(self, future: Future[Any]) -> BaseException | None:
        if not self._is_reported:
            on_gpu, self._is_reported = self._context.on_gpu, True
            self._context.report("Building" if on_gpu else "Building with nvcc, and for the CPU")
        while not wait([future], _POLL_SECONDS).done:
            self._context.heed()
        return future.exception()

    def library(self) -> Path:
        """Does not wait for the proof."""
        self.use_spare_cores()
        if self._await(self._needed):
            self.finish()
        return self._needed.result()

    def finish(self) -> list[Finding]:
        error, problem = self._await(self._needed), self._await(self.start_proof())
        if isinstance(problem, BuildError):
            raise self._failure(problem)
        if isinstance(error, BuildError):
            failure = self._failure(error)
            if problem or self._context.on_gpu:
                raise failure
            first = failure.findings[0]
            message = f"This builds with nvcc, but needs a GPU to be checked: {first.message}"
            raise JobError.of(Status.UNDECIDED, "needs-gpu", message, first.file, first.line)
        if error := error or (problem if self._context.on_gpu else None):
            if not isinstance(error, StitchError):
                raise error
            code = "missing-tool" if isinstance(error, MissingToolError) else "bad-pair"
            raise JobError.of(Status.UNDECIDED, code, str(error), self._cuda)
        message = f"The file was built for the CPU only. {problem}"
        return [Finding("missing-tool", "warning", message, str(self._cuda), 1)] if problem else []
