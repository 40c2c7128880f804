"""The paired timer's statistics, on simulated times. benchmarks/paired_timer.py has real ones."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch

from stitch_agents.jobs import Gain, JobError, Speedup, Status
from stitch_agents.verifier import paired, timer
from stitch_agents.verifier.race import changed_spans, share_weights
from stitch_agents.verifier.racing import Referee


def simulated(seed, gain=0.0, noise=0.02):
    """The clock drifts, the second of a pair runs warmer, and one call in twenty stalls."""
    generator, turns = random.Random(seed), itertools.count()

    def race(mode, count):
        def call(ms, turn, is_second):
            drifting = ms * (1 + 0.1 * math.sin(turn / 40)) * (0.97 if is_second else 1)
            spread = noise * (8 if mode == "latency" else 1)
            stall = generator.expovariate(1) * (generator.random() < 0.05)
            return drifting * generator.lognormvariate(0, spread) + stall

        return [
            (call(0.1, turn, turn % 2), call(0.1 * (1 + gain), turn, 1 - turn % 2))
            for turn in itertools.islice(turns, count)
        ]

    return race


def accepted(seeds, gain):
    return sum(paired.is_gain(paired.measure_gain(simulated(s, gain), True)) for s in seeds)


def test_a_gain_below_the_spread_of_single_calls_is_accepted():
    assert accepted(range(100), 0.02) >= 98


@pytest.mark.parametrize("gain", [0, -0.02])
def test_noise_drift_and_order_are_no_gain(gain):
    assert accepted(range(200), gain) <= 1


def test_the_interval_holds_the_true_ratio_and_narrows():
    found = [paired.speedup(simulated(seed, 0.05)("gpu", 64)) for seed in range(300)]
    assert sum(not (s.low < 1.05 < s.high) for s in found) <= 6
    few, many = (paired.speedup(simulated(0)("gpu", count)) for count in (32, 512))
    assert many.high - many.low < (few.high - few.low) / 2


def test_the_interval_has_the_ranks_of_the_sign_test():
    found = paired.speedup([(1, rank) for rank in range(1, 21) for _ in range(2)])
    assert (found.low, found.high) == pytest.approx((4, 17))


def test_slow_programs_get_few_calls_and_times_of_zero_are_no_error():
    assert (
        paired.measure(lambda _, n: [(90, 90 + 10 * (k % 5)) for k in range(n)], "gpu").pairs == 32
    )
    assert paired.measure(lambda _, n: [(0, 0)] * n, "region").ratio == 1


@pytest.mark.parametrize(
    ("gpu", "latency", "region", "wanted"),
    [
        (1.02, 1, None, True),
        (1.004, 1, None, False),
        (1.1, 0.9, None, False),  # it moved the time to the CPU
        (1, 1.1, None, True),
        (0.98, 1.1, None, False),
        (1.002, 1, 1.2, True),
        (0.999, 1, 1.2, False),  # it moved the time to another step
    ],
)
def test_a_gain_must_cost_the_whole_call_nothing(gpu, latency, region, wanted):
    ratios = (gpu, latency, region)
    found = (r and Speedup(1, r, r, r - 0.003, r + 0.003, 32) for r in ratios)
    assert paired.is_gain(Gain(*found)) == wanted


@pytest.mark.parametrize(
    ("one", "other", "changed", "wanted"),
    [
        ("abc", "abc", "b", ([("a", "b")], [("a", "b")])),
        ("acd", "abcd", "c", ([("a", "c")], [("a", "c")])),
        ("bd", "abcd", "", ([(None, None), ("b", "b")], [(None, "a"), ("b", "c")])),
        ("ax", "abc", "", ([("a", "x")], [("a", "c")])),
        ("ab", "ab", "", None),
        ("ab", "ab", "ab", None),
        ("abc", "bac", "c", None),
    ],
)
def test_both_programs_are_timed_between_the_same_unchanged_steps(one, other, changed, wanted):
    assert changed_spans(one, other, changed) == wanted


def test_the_rival_shares_weights_and_not_state():
    candidate, rival = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    with torch.no_grad():
        for tensor in candidate.state_dict().values():
            tensor += 3
        share_weights(candidate, rival, ["bias"], torch.device("cpu"))
    ours, theirs = candidate.state_dict(), rival.state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert [name for name in ours if ours[name].data_ptr() == theirs[name].data_ptr()] == ["weight"]


def test_a_queued_call_gets_its_inputs_only_after_the_wait():
    calls, seen = timer.RepeatedCalls(id, {"x": torch.ones(3)}, [], is_timed=False), []
    x = calls.inputs(0)["x"]
    calls._timer = SimpleNamespace(
        keep_busy=lambda: seen.append(x.sum().item()),
        time=lambda call, keep, is_queued: (1, keep(call())),
    )
    calls.one(1, lambda tensors: seen.append(tensors["x"].sum().item()), is_queued=True)
    assert seen == [0, 3]


def test_the_lead_follows_the_slower_program_and_ignores_a_first_call(monkeypatch):
    now, leads = [0.0], []
    idle = SimpleNamespace(record=id, synchronize=tuple, elapsed_time=lambda _: 1)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timer, "events", lambda: (idle, idle))
    cuda = SimpleNamespace(_sleep=leads.append, current_stream=lambda: idle, synchronize=tuple)
    fake = SimpleNamespace(cuda=cuda, empty=lambda *_, **__: torch.empty(1), uint8=None)
    monkeypatch.setattr(timer, "torch", fake)
    clock = timer.Timer()
    for seconds in [5, 5, *[0.001, 0.003] * 5]:
        clock.keep_busy()
        clock.time(lambda s=seconds: now.append(now.pop() + s), is_queued=True)
    assert max(leads) == pytest.approx(leads[-1]) == pytest.approx(6 * timer.CYCLES_PER_MS)


@pytest.mark.parametrize(
    "pairs", [[(1, 1e6)] * 2, [(-1, 1)] * 2, [(0, 0), (0, math.nan)], [(0, 0)]]
)
def test_times_that_the_judges_own_clock_rules_out_are_refused(pairs):
    def call(tensors):
        return tensors["x"] * 2

    expected = SimpleNamespace(calls=[{"x": torch.rand(4)}], loosest=1e-4)
    honest = timer.RepeatedCalls(call, expected.calls[0], [], is_timed=False)
    candidate = SimpleNamespace(
        ask=lambda *_, mode, seeds: ({"pairs": pairs}, honest.run(seeds)[1]), error=JobError.of
    )
    reference = SimpleNamespace(call=call, autocast=torch.no_grad, routing=None)
    context = SimpleNamespace(seed=1, device=torch.device("cpu"))
    with pytest.raises(JobError, match="reports") as raised:
        Referee(context, reference, None, candidate, expected, [], None)._race("gpu", 2)
    assert raised.value.status == Status.WRONG
