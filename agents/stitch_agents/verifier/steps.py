"""Checks each step of a generated module alone, fed the reference's inputs to that step.

In a deep or 16-bit model, PyTorch's own error can hide a wrong layer from any end-to-end tolerance.
The reference runs in lockstep with the candidate, so that only live tensors are ever held.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from stitch_agents.jobs import Finding
from stitch_agents.models.under_test import seed_everything
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.compare import (
    LOOSE,
    Distance,
    Tolerance,
    explain,
    measure,
    overflowed,
    worst_element,
)
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.neighbours import neighbours
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.export import Captured

LAYER_DEPTH = 4
"""A matmul, convolution, attention or recurrence counts as this many operators."""
MAX_DEPTH = 24
"""Of the operators between two checked tensors, where their tolerance is loose."""
FEW_SAMPLES, HOPELESS = 8, 10
"""After that many samples, a step that is this many times outside its tolerance is wrong."""
_LAYERS = re.compile(r"linear|matmul|mm$|einsum|^conv|attention|lstm|gru|rnn")


@dataclass(frozen=True)
class StepReport:
    checked: int = 0
    is_conclusive: bool = False
    """Whether no wrong layer can hide: inside a long fused step, or after the last checked one."""
    findings: tuple[Finding, ...] = ()
    """On the first step that diverges, in both files."""


class _Expected(NamedTuple):
    """One tensor in float64 and by PyTorch, both from the rounded truth of the earlier ones."""

    name: str
    truth: torch.Tensor
    pytorch: torch.Tensor


@dataclass(frozen=True)
class _Miss:
    step: str
    name: str
    distance: Distance
    tolerance: Tolerance
    element: str


def _original(name: str) -> str:
    return name.partition("@")[0]


def _is_conclusive(captured: Captured, tolerances: Mapping[str, Tolerance]) -> bool:
    """`tolerances` are those of the tensors that were checked."""
    depths: dict[fx.Node, int] = {}
    for node in captured.graph.nodes:
        depth = max((depths[given] for given in node.all_input_nodes), default=0)
        origin, value = captured.origins.get(node), node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        if origin and not origin.moves_only and (not is_tensor or value.is_floating_point()):
            depth += LAYER_DEPTH if _LAYERS.search(origin.operator) else 1
        if origin and is_tensor and (tolerance := tolerances.get(origin.name)):
            if not tolerance.is_telling or (tolerance.error > LOOSE and depth > MAX_DEPTH):
                return False
            depth = 0
        depths[node] = depth
    return bool(tolerances) and depths[captured.graph.output_node()] < LAYER_DEPTH


class StepCheck:
    def __init__(
        self,
        reference: Reference,
        captured: Captured,
        candidate: Candidate,
        generated: GeneratedModule,
        free: Sequence[str],
    ) -> None:
        self._reference, self._captured, self._free = reference, captured, free
        self._candidate, self._generated = candidate, generated
        self._origins = {origin.name: origin for origin in captured.origins.values()}

    def _lockstep(
        self, inputs: Tensors, seed: int, kinds: Mapping[str, torch.dtype]
    ) -> Iterator[_Expected]:
        """The tensors named in `kinds`, in the graph's order."""
        reference = self._reference
        exact, own = (reference.interpreter(exact=e).given(inputs) for e in (True, False))
        seed_everything(seed)
        for node in self._captured.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            with exact.keeping_generators(node):
                truth = exact.run_node(node)
            with reference.as_stock(at_worst=True):
                pytorch = own.run_node(node)
            origin = self._captured.origins.get(node)
            if origin and origin.name in kinds and isinstance(truth, torch.Tensor):
                yield _Expected(origin.name, truth, pytorch)
                truth = truth.to(kinds[origin.name])
                pytorch = truth.to(pytorch.dtype)
            exact.store(node, truth)
            own.store(node, pytorch)

    def _tolerance(self, expected: _Expected, *, spreads: bool) -> Tolerance:
        own = measure(expected.pytorch, expected.truth, expected.pytorch, spreads=spreads)
        return Tolerance.around(own, self._reference.precision)

    def run(self, inputs: Tensors, seed: int, when: str, *, spreads: bool) -> StepReport:
        """Both modules must be at the start of a trial."""
        described, _ = self._candidate.ask("describe", when)
        written = [(k, dtype) for k, dtype in described["written"] if _original(k) in self._origins]
        kinds = {_original(name): getattr(torch, dtype) for name, dtype in reversed(written)}
        uses = Counter(_original(name) for name, _ in written)
        lockstep, waiting = self._lockstep(inputs, seed, kinds), dict[str, _Expected]()
        checked, tolerances, misses = set[str](), dict[str, Tolerance](), list[_Miss]()

        def take(name: str) -> _Expected | None:
            while name not in waiting and (found := next(lockstep, None)):
                waiting[found.name] = found
            uses[name] -= 1
            return waiting.get(name) if uses[name] else waiting.pop(name, None)

        def exchange(message: dict[str, Any], tensors: Tensors) -> Tensors:
            ((full_name, result),) = tensors.items()
            name, step = _original(full_name), str(message["step"])
            expected = take(name)
            if expected is None or result.shape != expected.truth.shape:
                return tensors
            if not overflowed(expected.truth, expected.pytorch):
                checked.add(step)
                tolerances[name] = tolerance = self._tolerance(expected, spreads=spreads)
                distance = measure(result, expected.truth, expected.pytorch, spreads=spreads)
                if not tolerance.admits(distance):
                    element = worst_element(result, expected.truth, distance)
                    misses.append(_Miss(step, name, distance, tolerance, element))
            return {full_name: expected.truth.to(kinds[name])}

        self._candidate.ask("steps", when, inputs, exchange, seed=seed, names=[*dict(written)])
        if misses:
            with neighbours(self._reference, [inputs], self._free, seed) as nearby:
                for count, (moved,) in enumerate(nearby, 1):
                    sample = self._lockstep(moved, seed, kinds)
                    misses = self._remaining(misses, sample, spreads=spreads)
                    if not misses or (count >= FEW_SAMPLES and _is_hopeless(misses[0])):
                        break
        findings = self._findings(misses[0], when) if misses else ()
        return StepReport(len(checked), _is_conclusive(self._captured, tolerances), findings)

    def _remaining(
        self, misses: list[_Miss], sample: Iterator[_Expected], *, spreads: bool
    ) -> list[_Miss]:
        """After one more sample of PyTorch's error."""
        names, found = {miss.name for miss in misses}, {}
        for expected in (each for each in sample if each.name in names):
            found[expected.name] = self._tolerance(expected, spreads=spreads)
            if len(found) == len(names):
                break
        wider = (replace(m, tolerance=m.tolerance.wider(found[m.name])) for m in misses)
        return [miss for miss in wider if not miss.tolerance.admits(miss.distance)]

    def _findings(self, miss: _Miss, when: str) -> tuple[Finding, ...]:
        step, cuda, line = miss.step, self._generated.cuda, self._generated.line_of(miss.step)
        first = self._origins.get(step, self._origins[miss.name])
        source = f"{first.file.rpartition('/')[2]}:{first.line}"
        detail = f"{when}: {explain(miss.element, miss.distance, miss.tolerance)}"
        here = f"Step {step} ({source}) is the first to diverge. It writes {miss.name} wrongly "
        there = f"The CUDA for this line diverges from it: step {step}, at {cuda.name}:{line}."
        return (
            Finding("step-diverges", "error", f"{here}{detail}.", str(cuda), line),
            Finding("step-diverges", "error", there, first.file, first.line),
        )


def _is_hopeless(miss: _Miss) -> bool:
    return miss.distance.error > HOPELESS * miss.tolerance.error
