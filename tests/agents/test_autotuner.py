"""Choices that timing may overrule: their candidates' programs, their winners, and the record."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Function, kinds, planned, stitch
from stitch_agents.planner import autotuner
from stitch_agents.verifier import gpu_lock
from stitch_compiler.emit.cuda import cuda_text
from stitch_compiler.ir.choices import Candidate, Choice
from stitch_compiler.passes.tile_choice import LIBRARY
from stitch_runtime import build
from stitch_runtime.engine import Engine
from stitch_runtime.record import read_record

HOPPER = {"hopper_sms": 132, "gpu": "a GPU"}


def mlp(width):
    def forward(m, x):
        return x + m.down(F.gelu(m.up(x)))

    layers = {"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width)}
    return Function(forward, **layers).bfloat16(), torch.zeros(4 * width, width).bfloat16()


def test_winners_are_followed_and_recorded(tmp_path):
    first = planned(*(case := mlp(1024)), options=HOPPER)
    up, down = first.graph.choices
    assert sorted(autotuner.hottest(first)) == sorted([up, down])
    winners = {up: [*first.graph.choices[up].candidates][1], down: LIBRARY}
    assert not winners.items() & first.chosen.items()
    made = stitch(tmp_path, *case, options=HOPPER | {"winners": winners})
    assert kinds(made.plan) == ["kernel", "matmul"] and winners[up][:-1] in made.cuda.read_text()
    assert read_record(made.wrapper).choices == {"a GPU": winners}
    assert autotuner.hottest(made.plan) == []


def test_candidates_run_by_themselves_and_leave_the_plan_as_it_was(monkeypatch):
    monkeypatch.setattr(autotuner, "BUDGET", 0)
    monkeypatch.setattr(autotuner, "REPEATS", 2)
    plan = planned(*mlp(16), options=HOPPER)
    before, keys = cuda_text(plan, "a", ("b", "c")), [*plan.graph.choices]
    choice = plan.graph.choices[keys[0]]
    choice.candidates = {label: choice.candidates[label] for label in (choice.default, LIBRARY)}
    built = autotuner.built(plan, keys, build.HOST)
    assert [*built] == keys[:1] and cuda_text(plan, "a", ("b", "c")) == before

    locks, tuned_alone = [], []
    monkeypatch.setattr(gpu_lock, "using", lambda _, alone=False: nullcontext(locks.append(alone)))
    monkeypatch.setattr(Engine, "tune", lambda *_: tuned_alone.append(locks[-1]))
    monkeypatch.setattr(autotuner, "built", lambda *_: built)
    monkeypatch.setattr(autotuner, "microseconds", lambda runs: {LIBRARY: runs[LIBRARY]() or 1})
    monkeypatch.setattr(autotuner.tuning, "remember", lambda *_: None)
    assert autotuner.time_choices(plan, keys, torch.device("cpu")) == {keys[0]: LIBRARY}
    assert tuned_alone == [True, True]


def test_a_default_gives_way_only_to_a_clear_gain():
    choice = Choice("a", {"a": Candidate([]), "b": Candidate([]), LIBRARY: Candidate([], 2)})
    assert autotuner.winner(choice, {"a": 100, "b": 99, LIBRARY: 97}) == "a"
    assert autotuner.winner(choice, {"a": 100, "b": 96, LIBRARY: 95}) == "b"
    assert autotuner.winner(choice, {"a": 100, "b": 96, LIBRARY: 93}) == LIBRARY


@pytest.mark.parametrize(
    ("rows", "width", "is_library"),
    [(256, 8192, True), (128, 8192, False), (2048, 8192, False), (256, 2048, False)],
)
def test_the_library_wins_a_tie_where_tiles_share_weights_from_memory(rows, width, is_library):
    layer = nn.utils.skip_init(nn.Linear, width, width, dtype=torch.bfloat16)
    model = Function(lambda m, x: m.layer(x).tanh(), layer=layer)
    plan = planned(model, torch.zeros(rows, width).bfloat16(), options=HOPPER)
    (choice,) = plan.graph.choices.values()
    tied = dict.fromkeys(choice.candidates, choice.microseconds)
    assert (autotuner.winner(choice, tied) == LIBRARY) == is_library


@pytest.mark.gpu
def test_timing_finds_a_winner_and_keeps_it():
    device = torch.device("cuda", 0)
    plan = planned(*mlp(1024), options=HOPPER)
    winners = autotuner.time_choices(plan, autotuner.hottest(plan), device)
    assert winners and winners.items() <= autotuner.recall(device).items()
