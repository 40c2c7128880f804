"""All that a verification knows of the original, whatever the candidate. A worker keeps it."""

from contextlib import suppress

import torch

from stitch_agents.jobs import JobError, Precision, Run, Status
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import EXAMPLE_SEED, ModelUnderTest
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.memo import Memo
from stitch_agents.verifier.oracle import Oracle
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.routing import Routing
from stitch_agents.verifier.trials import EXAMPLE
from stitch_compiler.frontends.export import Captured


def _first_seed(context: Context) -> int:
    """The verdict on a draft decides which program is written, so no job's seed may sway it."""
    return EXAMPLE_SEED if isinstance(context.job.request, Run) else context.seed


class Baseline:
    def __init__(
        self,
        context: Context,
        model: ModelUnderTest,
        captured: Captured | None,
        precision: Precision,
        simulates_tf32: frozenset[str],
        left: frozenset[str] | None,
    ) -> None:
        """Only a generated module shows its routes, and `left` has those that it cannot."""
        context.report("Constructing the original", user_code=True)
        device, seed = context.device, _first_seed(context)
        memo = Memo(device, is_lasting=bool(context.job.keep_seconds))
        self.reference = reference = Reference(model, captured, precision, device, memo)
        reference.simulates_tf32 = simulates_tf32
        if captured and left is not None:
            routing = Routing(captured)
            if (routing.names or routing.codes) and left.isdisjoint(routing.names.values()):
                reference.routing = routing
        self.inputs = Inputs(
            reference.example.tensors, reference.draw, reference.axes, seed, device
        )
        torch.cuda.empty_cache()
        self.oracle = Oracle(reference, self.inputs)
        if context.on_gpu:  # a wait for another job must not count against the module's time
            context.report("Waiting for the GPU")
        with gpu_lock.using(device):
            context.report("Running the original", user_code=True)
            self._survey()
            context.report("Running the original in float64")
            self.oracle.settle_casts()
        self._batch = self.inputs.batch

    def _survey(self) -> None:
        inputs, reference = self.inputs, self.reference
        if inputs.batch != inputs.full_batch:
            with suppress(JobError):
                return reference.take_survey(inputs.make(EXAMPLE))
            inputs.batch = inputs.full_batch  # it takes no smaller batch
            reference.rebuild()
        try:
            return reference.take_survey(inputs.make(EXAMPLE))
        except JobError as failure:
            first = failure.findings[0]
            if first.code != "bad-module" or not reference.works_as_written():
                raise
        place = ", with all its tensors on the GPU" if reference.device.type == "cuda" else ""
        message = (
            f"{reference.model.name} works as written, but Stitch must call it many times, without "
            f"gradients{place}. {first.message}"
        )
        raise JobError.of(Status.UNDECIDED, "cannot-judge", message, first.file, first.line)

    def restart(self, context: Context) -> None:
        """Undoes what an earlier verification has left."""
        self.inputs.batch = self._batch
        self.reference.use_own_weights()
        if self.inputs.seed != (seed := _first_seed(context)):
            self.inputs.reseed(seed)
            if self.reference.memo.is_half_full:
                self.reference.memo.clear()
