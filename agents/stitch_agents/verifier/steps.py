"""Checks each step of a generated module alone, fed the reference's inputs to that step.

In a deep or 16-bit model, PyTorch's own error can hide a wrong layer from any end-to-end tolerance.
"""

from dataclasses import dataclass
from typing import Any

import torch

from stitch_agents.jobs import Finding
from stitch_agents.models.under_test import seed_everything
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.compare import Tolerance, explain, measure, overflowed
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.interpreter import Interpreter
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.export import Captured

MAX_ELEMENTS = 1 << 29
"""Of all the steps' results together, which are held in float64."""


@dataclass(frozen=True)
class StepReport:
    checked: int = 0
    total: int = 0
    findings: tuple[Finding, ...] = ()
    """On the first step that diverges, in both files."""


def _original(name: str) -> str:
    return name.partition("@")[0]


class StepCheck:
    def __init__(
        self,
        reference: Reference,
        captured: Captured,
        candidate: Candidate,
        generated: GeneratedModule,
    ) -> None:
        self._reference, self._captured = reference, captured
        self._candidate, self._pair = candidate, generated
        self._origins = {origin.name: origin for origin in captured.origins.values()}

    def _expected(
        self, inputs: Tensors, seed: int, kinds: dict[str, torch.dtype]
    ) -> tuple[Tensors, Tensors] | None:
        """Each tensor in float64 and by PyTorch, both from the rounded truth of earlier ones."""
        reference = self._reference
        truth: Tensors = {}
        own: Tensors = {}

        def keep_truth(name: str, value: torch.Tensor) -> torch.Tensor:
            if name not in kinds:
                return value
            truth[name] = value
            if sum(map(torch.numel, truth.values())) > MAX_ELEMENTS:
                raise OverflowError
            return value.to(kinds[name])

        def keep_own(name: str, value: torch.Tensor) -> torch.Tensor:
            if name not in kinds:
                return value
            own[name] = value
            return truth[name].to(kinds[name]).to(value.dtype)

        where = (self._captured, reference.module, reference.device)
        try:
            seed_everything(seed)
            Interpreter(*where, exact=True, checkpoint=keep_truth).call(inputs)
        except OverflowError:
            return None
        seed_everything(seed)
        with reference.as_stock(at_worst=True):
            Interpreter(*where, exact=False, checkpoint=keep_own).call(inputs)
        return truth, own

    def run(self, inputs: Tensors, seed: int, when: str, *, spreads: bool) -> StepReport:
        """Both modules must be at the start of a trial."""
        described, _ = self._candidate.ask("describe", when)
        written = {k: v for k, v in described["written"].items() if _original(k) in self._origins}
        kinds = {
            _original(name): getattr(torch, dtype) for name, dtype in reversed(written.items())
        }
        expected = self._expected(inputs, seed, kinds)
        if expected is None:
            return StepReport()
        truth, own = expected
        checked: set[str] = set()
        findings: list[Finding] = []

        def exchange(message: dict[str, Any], tensors: Tensors) -> Tensors:
            ((full_name, result),) = tensors.items()
            name, step = _original(full_name), str(message["step"])
            if name not in truth or result.shape != truth[name].shape:
                return tensors
            if not (findings or overflowed(truth[name], own[name])):
                checked.add(step)
                pytorch = measure(own[name], truth[name], own[name], spreads=spreads)
                tolerance = Tolerance.around(pytorch, self._reference.precision)
                distance = measure(result, truth[name], own[name], spreads=spreads)
                if not tolerance.admits(distance):
                    detail = explain(result, truth[name], distance, tolerance)
                    findings.extend(self._findings(step, name, f"{when}: {detail}"))
            return {full_name: truth[name].to(kinds[name])}

        self._candidate.ask("steps", when, inputs, exchange, seed=seed, names=list(written))
        return StepReport(len(checked), described["steps"], tuple(findings))

    def _findings(self, step: str, name: str, detail: str) -> list[Finding]:
        origin, cuda, line = self._origins[name], self._pair.cuda, self._pair.line_of(step)
        first = self._origins.get(step, origin)
        source = f"{first.file.rpartition('/')[2]}:{first.line}"
        here = f"Step {step} ({source}) is the first to diverge. It writes {name} wrongly {detail}."
        there = f"The CUDA for this line diverges from it: step {step}, at {cuda.name}:{line}."
        return [
            Finding("step-diverges", "error", here, str(cuda), line),
            Finding("step-diverges", "error", there, first.file, first.line),
        ]
