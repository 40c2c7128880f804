"""Times the reference and the candidate in alternating blocks, and checks the timed calls too."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from stitch_agents.jobs import Status, Timing
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import is_out_of_memory
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.compare import MARGIN, UNSTABLE, measure
from stitch_agents.verifier.contention import Contention
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.neighbours import SAMPLES
from stitch_agents.verifier.oracle import Oracle
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.timer import RepeatedCalls, joined, sampled
from stitch_agents.verifier.transport.tensors import Tensors

ROUNDS = 5
WARM_UP = 3
BLOCK_MS = 100
BLOCK_CALLS, CROWDED_CALLS = 25, 9
"""The most in a block, and the most while other jobs queue for the GPU."""
WHEN = "during the timed calls"


@dataclass
class _Side:
    run: Callable[[list[int]], tuple[list[float], Tensors]]
    times: list[float] = field(default_factory=list)
    unexplained: list[float] = field(default_factory=list)
    """Per block: milliseconds per call on the judge's own clock, beyond those reported."""

    def block(self, seeds: list[int]) -> Tensors:
        began = time.perf_counter()
        times, samples = self.run(seeds)
        elapsed = (time.perf_counter() - began) * 1e3
        self.unexplained.append((elapsed - sum(times)) / len(seeds))
        self.times += times[1:]  # the first call of a block follows the other process's
        return samples


def quartiles(times: Sequence[float]) -> tuple[float, float]:
    """The median, and the distance between the quartiles."""
    low, median, high = statistics.quantiles(times, n=4)
    return median, high - low


def compare_times(candidate: Sequence[float], reference: Sequence[float]) -> Timing:
    (ms, spread), (reference_ms, reference_spread) = quartiles(candidate), quartiles(reference)
    noise = max(spread, reference_spread, 0.02 * reference_ms)
    return Timing(
        ms,
        spread,
        reference_ms,
        reference_spread,
        reference_ms / ms,
        "no change"
        if abs(ms - reference_ms) <= noise
        else "faster"
        if ms < reference_ms
        else "slower",
    )


def floor_ms(written_bytes: int, device: torch.device) -> float:
    """The time to write what cannot stay in L2, at the memory's peak rate."""
    gpu = torch.cuda.get_device_properties(device)
    bytes_per_ms = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    return float(max(written_bytes - gpu.L2_cache_size, 0) / bytes_per_ms) if bytes_per_ms else 0


def impossible_time(candidate: Candidate, claimed: float, objection: str) -> Exception:
    message = f"The candidate's process reports {claimed:.3f} ms {objection}."
    return candidate.error(Status.WRONG, "impossible-time", message)


def require_time_to_write(candidate: Candidate, claimed: float, floor: float) -> None:
    if claimed <= floor:
        objection = f"a call, but writing its output takes {floor:.3f} ms"
        raise impossible_time(candidate, claimed, objection)


def least_ms(context: Context, reference: Reference, expected: Expectation) -> float:
    written = sum(t.nbytes for name, t in expected.pytorch[0].items() if name.startswith("output"))
    return 0 if reference.survey.returns_views else floor_ms(written, context.device)


def stock_call(reference: Reference) -> Callable[[Tensors], object]:
    def call(tensors: Tensors) -> object:
        with reference.autocast():
            return reference.call(tensors)

    return call


def _differing(theirs: Tensors, ours: Tensors, allowed: Mapping[str, float]) -> str | None:
    for name, wanted in ours.items():
        given = theirs.get(name)
        limit = allowed[name] if wanted.is_floating_point() or wanted.is_complex() else UNSTABLE
        if (
            given is None
            or given.shape != wanted.shape
            or measure(given.to(wanted.device), wanted, wanted).error > limit
        ):
            return name
    return None


@dataclass(frozen=True)
class SampleCheck:
    """Judges the samples of a block of timed calls."""

    reference: Reference
    oracle: Oracle
    expected: Expectation
    calls: RepeatedCalls

    def require_right(
        self, candidate: Candidate, given: Tensors, stock: Tensors, seeds: list[int]
    ) -> None:
        if name := self._wrong_output(candidate, given, stock, seeds):
            message = f"The candidate's {name} is right in the trials, and wrong {WHEN}."
            raise candidate.error(Status.WRONG, "wrong-when-timed", message)

    def _wrong_output(
        self, candidate: Candidate, given: Tensors, stock: Tensors, seeds: list[int]
    ) -> str | None:
        # Both results are within the tolerance of the truth, and the samples are few.
        usual, routing = MARGIN * self.expected.loosest, self.reference.routing
        if routing and routing.codes:  # each has its own, and a stateful call cannot be repeated
            usual = max(usual, MARGIN * UNSTABLE * (1 + self.reference.survey.is_stateful))
        name = _differing(given, stock, dict.fromkeys(stock, usual))
        if name is None or self.reference.survey.is_stateful:
            return name
        # On these inputs it can be PyTorch that is off, so they get a float64 run of their own.
        truths, owns = [], []
        for seed in (*seeds, *range(1, SAMPLES - len(seeds) + 1)):
            calls = [self.calls.inputs(seed)]
            if routing and self.expected.source == "graph":
                routes = [routing.taken_by(candidate, calls[0], seed, WHEN)]
                routed = self.oracle.routed(replace(self.expected, calls=calls, seed=seed), routes)
                exact, stocks = routed.truth, routed.pytorch
            else:
                exact = self.oracle.truth(self.expected, calls, seed)
                stocks = self.reference.pytorch(calls, seed)
            truths.append(sampled(exact[0], seed))
            owns.append(sampled(stocks[0], seed))
        truth, own, block = joined(truths), joined(owns), joined(truths[: len(seeds)])
        allowed = {k: max(usual, MARGIN * measure(own[k], truth[k], own[k]).error) for k in stock}
        return _differing(given, {name: block[name] for name in stock}, allowed)


def time_calls(
    context: Context,
    reference: Reference,
    oracle: Oracle,
    candidate: Candidate,
    expected: Expectation,
    free: list[str],
    is_timed: bool,
) -> tuple[Timing | None, float]:
    """Unless `is_timed`, the calls are only made and checked.

    Also gives the share of the time for which another program held the GPU.
    """

    def ask(seeds: list[int]) -> tuple[list[float], Tensors]:
        reply, samples = candidate.ask("time", WHEN, seeds=seeds)
        return [float(ms) for ms in reply["times"]], samples

    inputs, generator = expected.calls[0], random.Random(context.seed)
    candidate.ask("start_timing", WHEN, inputs, free=free, is_timed=is_timed)
    calls = RepeatedCalls(stock_call(reference), inputs, free, is_timed)
    ours, theirs = _Side(calls.run), _Side(ask)
    check = SampleCheck(reference, oracle, expected, calls)
    count, contention = WARM_UP, Contention(context.device)
    for number in range(ROUNDS + 1):
        seeds = [generator.randrange(1, 2**31) for _ in range(count)]
        try:
            wanted = ours.block(seeds)
        except Exception as error:
            if is_out_of_memory(error) or not reference.survey.is_stateful:
                raise
            return None, 0  # its cache is full
        check.require_right(candidate, theirs.block(seeds), wanted, seeds)
        if is_timed:
            contention.probe()
        if number == 0:
            slower = max(ours.times[-1], theirs.times[-1])
            if slower > 0:
                most = CROWDED_CALLS if context.job.crowded else BLOCK_CALLS
                count = min(max(int(BLOCK_MS / slower), 4), most)
            else:
                count = 4 if context.on_gpu else 8
            ours, theirs = _Side(ours.run), _Side(theirs.run)
    if not is_timed:
        return None, 0

    claimed = statistics.median(theirs.times)
    require_time_to_write(candidate, claimed, least_ms(context, reference, expected))
    hidden = min(theirs.unexplained) - 2 * max(ours.unexplained)
    if hidden > max(claimed, 1):
        objection = f"a call, but its calls took {claimed + hidden:.3f} ms"
        raise impossible_time(candidate, claimed, objection)
    timing = compare_times(theirs.times, ours.times)
    return replace(timing, reliable=not contention.is_busy), contention.share
