"""Works out each trial's expectation. Eager PyTorch is the truth, and the capture is checked first.

The captured graph gives the float64 run. If it computed something else than the module does, that
difference would pass for PyTorch's rounding error, and widen the tolerance until it was admitted.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

import torch

from stitch_agents.models.under_test import is_out_of_memory, summarise
from stitch_agents.verifier import outliers
from stitch_agents.verifier.compare import LOOSE, MARGIN, UNSTABLE, Tolerance
from stitch_agents.verifier.expectation import Expectation, Item, Source
from stitch_agents.verifier.hidden_keys import hiding_masked_keys
from stitch_agents.verifier.inputs import Inputs
from stitch_agents.verifier.neighbours import SAMPLES, jittered, neighbours
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.routing import Routes
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_agents.verifier.trials import EXAMPLE, SEQUENCE, Trial

T = TypeVar("T")

RERUNS = 6
"""For a tie or a mismatch to show again."""


class LeftOutError(Exception):
    """The original gives no answer to judge by on this trial. The text says why."""

    def __init__(self, reason: str, unstable: Expectation | None = None) -> None:
        super().__init__(reason)
        self.unstable = unstable
        """Its expectation, if there is one and it is merely too loose."""


class _OtherTwinError(LeftOutError):
    """The module's float64 copy differs from it by more than rounding."""


@contextmanager
def _leaving_out(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise LeftOutError(f"{doing} fails with {summarise(error).splitlines()[0]}") from error


def _is_near(expected: Expectation, results: list[Tensors]) -> bool:
    """Whether these are so near the truth that their error would not widen any tolerance."""
    floors = dict.fromkeys(expected.tolerances, Tolerance.floor("match", 1 / MARGIN))
    strict = replace(expected, pytorch=expected.truth, tolerances=floors)
    return strict.has_shapes_of(results) and strict.admits(results)


class Oracle:
    def __init__(self, reference: Reference, inputs: Inputs) -> None:
        self._reference, self._inputs = reference, inputs

    def calls(self, trial: Trial, first: int = 0) -> list[Tensors]:
        count = SEQUENCE if self._reference.survey.is_stateful else 1
        return [self._inputs.make(trial, first + number) for number in range(count)]

    def marked_calls(self, trial: Trial) -> list[Tensors]:
        return self.calls(replace(trial, change=trial.marked or trial.change))

    def expect(self, trial: Trial) -> Expectation:
        """Raises `LeftOutError` where the original fails, or none of its results is stable."""

        def outcome() -> Expectation | tuple[str, Expectation | None]:
            try:
                return self._expect(trial)
            except LeftOutError as cause:
                return str(cause), cause.unstable

        found = self.remembered(replace(trial, may_refuse=False, checks_steps=False), outcome)
        if isinstance(found, tuple):
            raise LeftOutError(*found)
        return replace(found, trial=trial)

    def remembered(self, name: Hashable, make: Callable[[], T]) -> T:
        """For what depends only on its name, the present weights, the seed and the batch size."""
        reference, inputs = self._reference, self._inputs
        return reference.memo.once((name, reference.version, inputs.seed, inputs.batch), make)

    def _expect(self, trial: Trial) -> Expectation:
        reference, seed = self._reference, self._inputs.seed_of(trial)
        if trial.spreads and reference.spreads_unlike_a_gpu:
            raise LeftOutError("grid_sample treats it otherwise on a GPU")
        blank = Expectation(trial, seed, self.calls(trial))
        with _leaving_out("the original"):
            if trial.marked:
                masks = outliers.unreached(reference, trial, self.marked_calls(trial), seed)
                blank = replace(blank, unreached=masks)
            blank = replace(blank, pytorch=reference.pytorch(blank.calls, seed, trial.layout))
        expected = self._with_truth(blank)
        if trial.marked:
            expected = outliers.where_pytorch_is_accurate(expected)
            if not expected.tolerances:
                raise LeftOutError("PyTorch itself is not accurate")
        stable = expected.where_stable()
        if expected.instability and not stable.tolerances:
            raise LeftOutError(expected.instability, expected)
        return stable

    def attempt(self, trial: Trial) -> Expectation | None:
        with suppress(LeftOutError):
            return self.expect(trial)
        return None

    def _with_truth(self, blank: Expectation) -> Expectation:
        graph, mismatch = blank, None
        if self._reference.is_interpretable:
            with suppress(LeftOutError):  # the graph may not hold at these sizes, or in float64
                graph = self._measured(blank, "graph")
                if not (mismatch := graph.mismatch and self._confirmed_mismatch(graph)):
                    return replace(graph, mismatch=None)
        try:
            twin = self._measured(blank, "twin")
            # On odd strides it can be a kernel of PyTorch's that is wrong, as 16-bit attention is
            # on misaligned inputs in 2.11. The module in float64 then agrees with the graph.
            if mismatch and blank.trial.layout != "dense" and _is_near(graph, twin.truth):
                return twin
            self._check_twin(twin)
            if not (mismatch and twin.instability):
                return replace(twin, mismatch=mismatch)
        except _OtherTwinError:
            dtypes = self._reference.survey.dtypes.values()
            if not mismatch and not {torch.float16, torch.bfloat16}.isdisjoint(dtypes):
                raise  # the rounding of 16 bits would then be the candidate's error
        except LeftOutError:
            if not mismatch:
                raise
        return replace(self._measured(blank, "eager"), mismatch=mismatch)

    def _check_twin(self, twin: Expectation) -> None:
        if _is_near(twin, twin.pytorch):
            return
        with _leaving_out("a rerun"):
            is_alike = self._reference.twin_is_alike(twin.calls, twin.seed, twin.trial.layout)
        if not is_alike:
            raise _OtherTwinError("its float64 copy computes something else")

    def truth(self, like: Expectation, calls: list[Tensors], seed: int) -> list[Tensors]:
        """For other calls, from where `like` has it."""
        reference, layout = self._reference, like.trial.layout
        with hiding_masked_keys() if like.trial.spreads and reference.attends else nullcontext():
            if like.source == "graph":
                return reference.graph(calls, seed, exact=True)
            if like.source == "twin":
                return reference.twin(calls, seed, layout)
            return reference.pytorch(calls, seed, layout, plain=True)

    def routed(self, expected: Expectation, routes: list[Routes]) -> Expectation:
        """With both runs on one routing, which is that of `routes` wherever there is a tie."""
        reference, calls, seed = self._reference, expected.calls, expected.seed
        with _leaving_out("its graph"):
            truth = reference.graph(calls, seed, exact=True, routes=routes)
            pytorch = reference.graph(calls, seed, routes=routes)
        return replace(expected, truth=truth, pytorch=pytorch).around_pytorch(reference.precision)

    def _measured(self, blank: Expectation, source: Source) -> Expectation:
        expected = self._measured_freely(blank, source)
        is_routed = self._reference.routing and source == "graph" and expected.tolerances
        return self.routed(expected, [{} for _ in blank.calls]) if is_routed else expected

    def _measured_freely(self, blank: Expectation, source: Source) -> Expectation:
        """Adds the truth and the tolerances to PyTorch's result. `mismatch` is only a suspicion."""
        reference, eager = self._reference, blank.pytorch
        expected = replace(blank, source=source)
        with _leaving_out("its float64 run"):
            expected = replace(expected, truth=self.truth(expected, blank.calls, blank.seed))
        if not expected.has_shapes_of(eager):
            if source != "graph":
                raise LeftOutError("its float64 run gives other shapes")
            return replace(expected, tolerances={}, mismatch="its results have other shapes")
        expected = expected.around_pytorch(reference.precision)
        if source != "graph" or math.isinf(expected.loosest) or _is_near(expected, eager):
            return expected
        # The graph in PyTorch's own types shows how much of the distance rounding explains.
        with _leaving_out("its graph"):
            rounded = replace(expected, pytorch=reference.graph(blank.calls, blank.seed))
        rounded = rounded.around_pytorch(reference.precision)
        is_ordinary = not (blank.trial.spreads or blank.trial.marked)
        suspicion = "its results differ" if is_ordinary and not rounded.admits(eager) else None
        if reference.precision == "fast":  # autocast acts otherwise on a graph than on its module
            return replace(expected, mismatch=suspicion)
        least = {
            item: t.tighter(rounded.tolerances[item]) for item, t in expected.tolerances.items()
        }
        return replace(expected, tolerances=least, mismatch=suspicion)

    def _confirmed_mismatch(self, suspect: Expectation) -> str | None:
        """Eager may use other kernels than the graph. Their luck does not last over reruns."""
        if not suspect.tolerances:
            return suspect.mismatch
        reference, seed, details = self._reference, suspect.seed, []
        with neighbours(reference, suspect.calls, self._inputs.free, seed) as nearby:
            for calls in itertools.chain([suspect.calls], itertools.islice(nearby, RERUNS)):
                with _leaving_out("a rerun"):
                    eager = reference.pytorch(calls, seed, suspect.trial.layout, plain=True)
                    rounded = reference.graph(calls, seed, plain=True)
                    truth = reference.graph(calls, seed, exact=True)
                    graph = replace(suspect, truth=truth, pytorch=rounded).around_pytorch("match")
                if not (misses := graph.misses(eager)):
                    return None
                distance = graph.distance(misses[0], eager).error
                details.append(f"its {misses[0].name} is off by a relative {distance:.2g}")
        return details[0]

    def settle_casts(self) -> None:
        """A cast to fewer bits is mostly storage, which the float64 run leaves out.

        But it can be the very point, as in `x - x.half()`. Then PyTorch is far from that run, and
        much nearer to one that rounds as the casts do.
        """
        reference = self._reference
        if not reference.has_narrowing_casts:
            return
        seed, calls, errors = self._inputs.seed_of(EXAMPLE), self.calls(EXAMPLE), []
        with suppress(LeftOutError), _leaving_out("the original"):
            blank = Expectation(
                EXAMPLE, seed, calls, pytorch=reference.pytorch(calls, seed, plain=True)
            )
            for keeps_casts in (False, True):
                reference.keeps_casts = keeps_casts
                measured = replace(blank, truth=self.truth(blank, calls, seed))
                errors.append(measured.around_pytorch("match").loosest)
                if errors[0] <= LOOSE:
                    break
        reference.keeps_casts = len(errors) == 2 and errors[1] * 10 < errors[0]

    def resampled(self, expected: Expectation, results: list[Tensors]) -> Expectation:
        """With the tolerances of PyTorch's largest error over the trial's neighbours.

        More samples could only widen them, so this stops as soon as they admit `results`.
        """
        reference, seed = self._reference, expected.seed
        distances = expected.distances(expected.misses(results), results)
        if any(math.isinf(distance.error) for distance in distances.values()):
            return expected
        with neighbours(reference, expected.calls, self._inputs.free, seed) as nearby:
            for calls in nearby:
                with suppress(LeftOutError), _leaving_out("a neighbour"):
                    pytorch = reference.pytorch(calls, seed, expected.trial.layout)
                    blank = replace(expected, calls=calls, pytorch=pytorch)
                    expected = expected.widened(self._measured(blank, expected.source))
                if all(expected.tolerances[item].admits(d) for item, d in distances.items()):
                    break
        return expected

    def is_near_tie(self, expected: Expectation, item: Item, results: list[Tensors]) -> bool:
        """Whether PyTorch errs as much when its inputs move by one unit in the last place.

        That happens near a tie in a maximum, a threshold or a saturated softmax. PyTorch's first
        error was then luck, and the trial can neither pass nor fail anyone.
        """
        reference, free = self._reference, self._inputs.free
        distance, tolerance = expected.distance(item, results), expected.tolerances[item]
        generator = torch.Generator(reference.device).manual_seed(expected.seed)
        # As on the diagonal of sqrt(2 - 2 x x'), where one rounding in two leaves exactly 0.
        is_from_zero = 0 < distance.from_zero < math.inf
        for _ in range(SAMPLES if is_from_zero else RERUNS * (distance.error <= 10 * UNSTABLE)):
            calls = [
                {k: jittered(t, 0, generator) if k in free else t for k, t in given.items()}
                for given in expected.calls
            ]
            rerun = reference.pytorch(calls, expected.seed, expected.trial.layout)
            if not expected.has_shapes_of(rerun):
                return True
            own = expected.distance(item, rerun)
            is_worse = own.error > tolerance.error * 2 / 3 or own.peak > tolerance.peak * 2 / 3
            if is_from_zero:
                is_worse = distance.from_zero <= MARGIN * own.from_zero < math.inf
            if is_worse and Tolerance.around(own, reference.precision).admits(distance):
                return True
        return False
