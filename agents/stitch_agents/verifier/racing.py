"""The judge's side of a race between the candidate and its rival. It checks the timed calls too."""

import random
import statistics
import time

import torch

from stitch_agents.jobs import Gain, Rival
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import is_out_of_memory
from stitch_agents.verifier import paired
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.contention import Contention
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.oracle import Oracle
from stitch_agents.verifier.paired import Mode, Pair
from stitch_agents.verifier.race import in_turns
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.timer import RepeatedCalls
from stitch_agents.verifier.timing import (
    WHEN,
    SampleCheck,
    impossible_time,
    least_ms,
    require_time_to_write,
    stock_call,
)
from stitch_agents.verifier.transport.tensors import Tensors

BESIDE = "beside the best program"


class _CacheFullError(Exception):
    """A model that keeps state can take no more calls."""


class Referee:
    """For a candidate that has just been through `time_calls`."""

    def __init__(
        self,
        context: Context,
        reference: Reference,
        oracle: Oracle,
        candidate: Candidate,
        expected: Expectation,
        free: list[str],
        apart: Candidate | None,
    ) -> None:
        """`apart` is the rival, if it has a process of its own."""
        self._apart, self._free = apart, free
        self._context, self._reference, self._candidate = context, reference, candidate
        self._calls = RepeatedCalls(stock_call(reference), expected.calls[0], free, is_timed=False)
        self._check = SampleCheck(reference, oracle, expected, self._calls)
        self._expected, self._generator = expected, random.Random(context.seed + 1)
        self.contention = Contention(context.device)

    def _one_apart(self, side: int, mode: Mode, seed: int) -> tuple[float, Tensors]:
        entrant = self._apart if side and self._apart else self._candidate
        reply, samples = entrant.ask("time", WHEN, seeds=[seed], is_queued=mode != "latency")
        return float(reply["times"][0]), samples

    def _pairs(self, mode: Mode, seeds: list[int]) -> tuple[list[Pair], Tensors]:
        if self._apart:
            return in_turns(self._one_apart, mode, seeds)
        reply, samples = self._candidate.ask("race", WHEN, mode=mode, seeds=seeds)
        return [(float(ms), float(rival_ms)) for ms, rival_ms in reply["pairs"]], samples

    def _race(self, mode: Mode, count: int) -> list[Pair]:
        seeds = [self._generator.randrange(1, 2**31) for _ in range(count)]
        try:
            _, wanted = self._calls.run(seeds)
        except Exception as error:
            if is_out_of_memory(error) or not self._reference.survey.is_stateful:
                raise
            raise _CacheFullError from error
        if self._context.device.type == "cuda":  # or those calls would slow the race
            torch.cuda.synchronize()
        began = time.perf_counter()
        pairs, samples = self._pairs(mode, seeds)
        elapsed = (time.perf_counter() - began) * 1e3
        self._check.require_right(self._candidate, samples, wanted, seeds)
        claimed = sum(map(sum, pairs))
        if len(pairs) != count or not (claimed <= elapsed and min(map(min, pairs)) >= 0):
            raise impossible_time(self._candidate, claimed, f"within {elapsed:.3f} ms")
        return pairs

    def _timed_race(self, mode: Mode, count: int) -> list[Pair]:
        pairs = self._race(mode, count)
        if mode != "region":
            floor = least_ms(self._context, self._reference, self._expected)
            require_time_to_write(self._candidate, statistics.median(ms for ms, _ in pairs), floor)
        if count == paired.MIN_PAIRS:
            self.contention.probe()
        return pairs

    def _enter(self, rival: Rival, is_timed: bool) -> bool:
        """Whether the two differ in a region that can be timed alone."""
        if self._apart:
            inputs = self._expected.calls[0]
            self._apart.ask("start_timing", WHEN, inputs, free=self._free, is_timed=is_timed)
            return False
        reply, _ = self._candidate.ask(
            "start_race",
            BESIDE,
            self._expected.calls[0],
            changed=rival.changed,
            state=self._reference.survey.state,
        )
        return bool(reply["has_region"])

    def gain_over(self, rival: Rival, is_timed: bool) -> Gain | None:
        """Unless `is_timed`, a few calls of each kind are only made and checked."""
        has_region = self._enter(rival, is_timed)
        try:
            if is_timed:
                most = paired.CROWDED_PAIRS if self._context.job.crowded else paired.MAX_PAIRS
                return paired.measure_gain(self._timed_race, has_region, most)
            for mode in paired.MARGINS:
                self._race(mode, 2)
        except _CacheFullError:
            pass
        return None
