"""Checks each step of a generated module alone, fed the reference's inputs to that step.

In a deep or 16-bit model, PyTorch's own error can hide a wrong layer from any end-to-end tolerance.
The reference runs in lockstep with the candidate, so that only live tensors are ever held.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from stitch_agents.jobs import Finding
from stitch_agents.models.under_test import seed_everything
from stitch_agents.verifier import regions
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.codes import before_rounding, rounded
from stitch_agents.verifier.compare import (
    Distance,
    Tolerance,
    explain,
    measure,
    worst_element,
)
from stitch_agents.verifier.folded_norms import SCALED, folded_norms
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.neighbours import neighbours
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.regions import original_name
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.export import Captured

FEW_SAMPLES, HOPELESS = 8, 10
"""After that many samples, a step that is this many times outside its tolerance is wrong."""

_Both = tuple[Any, Any]
"""A node's value in float64, and by PyTorch."""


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
    tolerance: Tolerance
    is_overflowed: bool
    is_codes: bool = False
    """It is a quantised activation, of which these two have yet to be rounded."""

    def stored(self, dtype: torch.dtype) -> torch.Tensor:
        return rounded(self.truth, dtype) if self.is_codes else self.truth.to(dtype)


@dataclass(frozen=True)
class _Checked:
    """Which of the original's tensors a program writes."""

    kinds: dict[str, torch.dtype]
    recomputed: dict[str, frozenset[str]]
    """For each, the others that it follows from, and that its step computes rather than reads."""


@dataclass(frozen=True)
class _Miss:
    step: str
    name: str
    distance: Distance
    tolerance: Tolerance
    element: str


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
        self, inputs: Tensors, seed: int, checked: _Checked, *, spreads: bool
    ) -> Iterator[_Expected]:
        """In the graph's order.

        A step that computes a tensor again is not fed its truth. So the rest of that step's region
        runs a second time, from what each interpreter itself made of that tensor.
        """
        reference, captured, kinds = self._reference, self._captured, checked.kinds
        exact, own = (reference.interpreter(exact=e).given(inputs) for e in (True, False))
        for chain in captured.roundings:
            if captured.name(chain[-1]) in kinds:
                own.unrounded.update(chain)
        reruns = regions.reruns(captured, kinds, checked.recomputed)
        unfed = defaultdict[str, dict[fx.Node, _Both]](dict)

        def run(node: fx.Node, given: Mapping[fx.Node, _Both]) -> _Both:
            with exact.keeping_generators(node):
                truth = exact.run_with(node, {n: both[0] for n, both in given.items()})
            with reference.as_stock(at_worst=True):
                return truth, own.run_with(node, {n: both[1] for n, both in given.items()})

        seed_everything(seed)
        for node in captured.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            name = origin.name if (origin := captured.origins.get(node)) else ""
            for last in reruns.get(node, ()):
                if not unfed[last].keys().isdisjoint(node.all_input_nodes):
                    with exact.keeping_generators(node):
                        unfed[last][node] = run(node, unfed[last])
            truth, pytorch = run(node, {})
            if name in kinds and isinstance(truth, torch.Tensor):
                for last in reruns.get(node, ()):
                    unfed[last].setdefault(node, (truth, pytorch))
                    if node in own.unrounded and last != name:  # it is read as codes
                        del unfed[last][node]
                truth, pytorch = unfed.pop(name, {}).get(node, (truth, pytorch))
                error = measure(pytorch, truth, pytorch, spreads=spreads)
                tolerance = Tolerance.around(error, reference.precision)
                facts = (tolerance, error.is_overflowed, node in own.unrounded)
                expected = _Expected(name, truth, pytorch, *facts)
                yield expected
                truth = expected.stored(kinds[name])
                pytorch = truth.to(node.meta["val"].dtype if expected.is_codes else pytorch.dtype)
            exact.store(node, truth)
            own.store(node, pytorch)

    def _remembered(self, key: object, lockstep: Iterator[_Expected]) -> Iterator[_Expected]:
        memo = self._reference.memo
        if (known := memo.get(key)) is not None:
            yield from known
            return
        gathered, size = list[_Expected](), 0 if memo.is_lasting else math.inf
        for expected in lockstep:
            size += expected.truth.nbytes + expected.pytorch.nbytes
            gathered = [*gathered, expected] if size <= memo.room else []
            yield expected
        if gathered:
            memo.offer(key, gathered)

    def run(self, inputs: Tensors, seed: int, when: str, *, spreads: bool) -> StepReport:
        """Both modules must be at the start of a trial, and `seed` must be that of `inputs`."""
        reply, _ = self._candidate.ask("describe", when)
        described, steps = reply["described"], reply["uses"]
        norms = folded_norms(self._captured, [[described[i][0] for i in own] for _, own in steps])
        standing_for = {name + SCALED: name for name in norms}
        described = [(standing_for.get(name, name), *rest) for name, *rest in described]
        results = (described[index][:2] for _, writes in steps for index in writes)
        written = [(name, dtype) for name, dtype in results if original_name(name) in self._origins]
        kinds = {original_name(name): getattr(torch, dtype) for name, dtype in reversed(written)}
        nearest = regions.nearest(self._captured, kinds)
        named = _Checked(kinds, regions.recomputed(nearest, described, steps))
        uses = Counter(original_name(name) for name, _ in written)
        shapes = (*(tensor.shape for tensor in inputs.values()),)
        key = (self._reference.version, seed, shapes, *kinds.items(), *named.recomputed.items())
        lockstep = self._remembered(key, self._lockstep(inputs, seed, named, spreads=spreads))
        waiting = dict[str, _Expected]()
        checked, tolerances, misses = set[str](), dict[str, Tolerance](), list[_Miss]()

        def take(name: str) -> _Expected | None:
            while name not in waiting and (found := next(lockstep, None)):
                waiting[found.name] = found
            uses[name] -= 1
            return waiting.get(name) if uses[name] else waiting.pop(name, None)

        def exchange(message: dict[str, Any], tensors: Tensors) -> Tensors:
            ((full_name, result),) = tensors.items()
            name, step = original_name(full_name), str(message["step"])
            expected = take(name)
            if expected is None or result.shape != expected.truth.shape:
                return tensors
            if not expected.is_overflowed:
                checked.add(step)
                tolerances[name] = tolerance = expected.tolerance
                judged = before_rounding(result, expected.truth) if expected.is_codes else result
                distance = measure(judged, expected.truth, expected.pytorch, spreads=spreads)
                if not tolerance.admits(distance):
                    element = worst_element(result, expected.truth, distance)
                    misses.append(_Miss(step, name, distance, tolerance, element))
            return {full_name: expected.stored(kinds[name])}

        names = [*dict(written)]
        self._candidate.ask("steps", when, inputs, exchange, seed=seed, names=names, norms=norms)
        if self._reference.memo.is_lasting:
            deque(lockstep, 0)
        if misses:
            with neighbours(self._reference, [inputs], self._free, seed) as nearby:
                for count, (moved,) in enumerate(nearby, 1):
                    sample = self._lockstep(moved, seed, named, spreads=spreads)
                    misses = self._remaining(misses, sample)
                    if not misses or (count >= FEW_SAMPLES and _is_hopeless(misses[0])):
                        break
        findings = self._findings(misses[0], when) if misses else ()
        return StepReport(len(checked), regions.is_conclusive(self._captured, tolerances), findings)

    @staticmethod
    def _remaining(misses: list[_Miss], sample: Iterator[_Expected]) -> list[_Miss]:
        """After one more sample of PyTorch's error."""
        names, found = {miss.name for miss in misses}, {}
        for expected in (each for each in sample if each.name in names):
            found[expected.name] = expected.tolerance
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
