"""The judge's side of a race between the candidate and its rival. It checks the timed calls too."""

import random
import statistics
import time
from dataclasses import asdict

from stitch_agents.jobs import Gain, Rival
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import EXAMPLE_SEED, is_out_of_memory
from stitch_agents.verifier import paired
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.contention import Contention
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.oracle import Oracle
from stitch_agents.verifier.paired import Mode, Pair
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
    ) -> None:
        self._context, self._reference, self._candidate = context, reference, candidate
        self._calls = RepeatedCalls(stock_call(reference), expected.calls[0], free, is_timed=False)
        self._check = SampleCheck(reference, oracle, expected, self._calls)
        self._expected, self._generator = expected, random.Random(context.seed + 1)
        self.contention = Contention(context.device)

    def _race(self, mode: Mode, count: int) -> list[Pair]:
        seeds = [self._generator.randrange(1, 2**31) for _ in range(count)]
        try:
            _, wanted = self._calls.run(seeds)
        except Exception as error:
            if is_out_of_memory(error) or not self._reference.survey.is_stateful:
                raise
            raise _CacheFullError from error
        began = time.perf_counter()
        reply, samples = self._candidate.ask("race", WHEN, mode=mode, seeds=seeds)
        elapsed = (time.perf_counter() - began) * 1e3
        self._check.require_right(self._candidate, samples, wanted, seeds)
        pairs = [(float(ms), float(rival_ms)) for ms, rival_ms in reply["pairs"]]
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

    def gain_over(self, rival: Rival, is_timed: bool) -> Gain | None:
        """Unless `is_timed`, a few calls of each kind are only made and checked."""
        reply, _ = self._candidate.ask(
            "load_rival",
            "beside the best program",
            self._expected.calls[0],
            target=asdict(rival.target),
            changed=rival.changed,
            seed=EXAMPLE_SEED,
            state=self._reference.survey.state,
        )
        try:
            if is_timed:
                return paired.measure_gain(self._timed_race, bool(reply["has_region"]))
            for mode in paired.MARGINS:
                self._race(mode, 2)
        except _CacheFullError:
            pass
        return None
