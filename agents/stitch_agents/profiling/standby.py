"""A kept worker's profilers get ready while the language model writes the next candidate.

They are never used for a second candidate, and they end with the worker.
"""

from contextlib import closing, suppress
from dataclasses import replace

import torch

from stitch_agents.jobs import Profiling, Target
from stitch_agents.models.context import Context
from stitch_agents.profiling.launcher import tops_in_tmp
from stitch_agents.profiling.modules import Profilers, as_profiled
from stitch_agents.verifier.generated import GeneratedModule
from stitch_profiles.records import Profile

OPTIONS = Profiling(kernels=1, original=False)
"""ncu takes seconds for each kernel."""
ROOM = 4
"""Three processes hold the module at once if this many times the check's memory is free."""


def _has_room(context: Context) -> bool:
    with suppress(RuntimeError):  # after a failed assertion on the GPU
        free, _ = torch.cuda.mem_get_info(context.device)
        return ROOM * torch.cuda.max_memory_allocated(context.device) <= free
    return False


class ProfilerStandby:
    def __init__(self) -> None:
        self._profilers: Profilers | None = None
        self._key: object = None

    @staticmethod
    def of(context: Context) -> "ProfilerStandby":
        def make() -> ProfilerStandby:
            return context.kept.stack.enter_context(closing(ProfilerStandby()))

        return context.kept.once("profilers", None, make)

    def start(self, context: Context, generated: GeneratedModule) -> None:
        """For this module or another version of it. They leave the GPU alone so far."""
        wrapper = str(generated.wrapper)
        key = as_profiled(context, generated).job.serving, context.seed, tops_in_tmp([wrapper])
        if self._profilers is None or key != self._key:
            self.close()
            self._profilers, self._key = Profilers(context, Target(wrapper), OPTIONS), key

    def take(self, context: Context, candidate: Target, changed: tuple[str, ...]) -> Profile:
        assert self._profilers is not None
        with closing(self):
            if _has_room(context):
                self._profilers.launcher.prepare()
            return self._profilers.take(context, candidate, replace(OPTIONS, steps=changed))

    def prepare_next(self, context: Context, generated: GeneratedModule) -> None:
        """After a check, which shows how much memory the module needs."""
        if not (context.job.keep_seconds and _has_room(context)):
            self.close()
            return
        self.start(context, generated)
        assert self._profilers is not None
        self._profilers.launcher.prepare()

    def close(self) -> None:
        profilers, self._profilers = self._profilers, None
        if profilers:
            profilers.close()
