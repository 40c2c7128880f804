"""A generated module as a candidate: builds it, and finds its steps' lines."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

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

    def _failure(self, error: BuildError) -> JobError:
        whole = Finding("build-error", "error", str(error).strip()[-2000:], str(self.cuda), 1)
        return JobError(Status.WRONG, *(compiler_findings(error.log, self.cuda) or [whole]))

    def start_building(self, context: Context) -> None:
        """So that the compiler runs beside other work. `build` finds the result in the cache.

        It is a process, as a thread would wait for the interpreter after every file that it read.
        """
        command = [
            sys.executable,
            "-P",
            "-m",
            build.__name__,
            str(self.cuda),
            target_of(context.device),
        ]
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def build(self, context: Context) -> list[Finding]:
        """For the GPU. Without one, for the CPU, while nvcc shows that the file would build."""
        context.report("Building" if context.on_gpu else "Building with nvcc, and for the CPU")
        with ThreadPoolExecutor() as pool:
            needed = pool.submit(build.build, self.cuda, target_of(context.device))
            proof = needed if context.on_gpu else pool.submit(build.build, self.cuda, DEFAULT_ARCH)
        if isinstance(problem := proof.exception(), BuildError):
            raise self._failure(problem)
        if isinstance(error := needed.exception(), BuildError):
            failure = self._failure(error)
            if problem:
                raise failure
            first = failure.findings[0]
            message = f"This builds with nvcc, but needs a GPU to be checked: {first.message}"
            raise JobError.of(Status.UNDECIDED, "needs-gpu", message, first.file, first.line)
        if isinstance(error, StitchError):
            code = "missing-tool" if isinstance(error, MissingToolError) else "bad-pair"
            raise JobError.of(Status.UNDECIDED, code, str(error), self.cuda)
        needed.result()
        message = f"The file was built for the CPU only. {problem}"
        return [Finding("missing-tool", "warning", message, str(self.cuda), 1)] if problem else []
