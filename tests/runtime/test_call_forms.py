"""What `forward` can tell of a call, or do to it, beyond the values of its tensors."""

import copy
import functools
import itertools
import logging
from collections import OrderedDict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, planned, stitch
from stitch_compiler.errors import CaptureError
from stitch_runtime import StitchError

X = torch.randn(2, 4)
LOG = logging.getLogger("call forms")
CONFIG = {"gain": 1.5}


@dataclass
class State:
    h: torch.Tensor
    scale: float = field(init=False, default=1.0)


@dataclass
class Derived:
    logits: torch.Tensor

    def __post_init__(self):
        self.probabilities = self.logits.softmax(-1)


@dataclass
class Rescaled:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x / 255


@dataclass
class Batch:
    x: torch.Tensor
    temperature: ClassVar[float] = 2.0

    def __post_init__(self):
        self.total, self.options = self.x.sum(), SimpleNamespace(gain=2.0)


def with_gain(gain):
    (batch := Batch(X)).options.gain = gain
    return batch


def stores(_, x, state):
    state[0] = x + state[0]
    return x * 2


def sets(_, x, state):
    state.h = x + state.h
    return x * 2


def scales(_, x):
    state = State(x * 2)
    state.scale = 3.0
    return state


def tags(_, x):
    (y := x * 2).tag = "doubled"
    return y


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (stores, [[X]], "changes its argument inputs"),
        (stores, [{0: X}], "changes its argument"),
        (sets, [State(X)], "changes its argument"),
        (lambda _, x, skips: x + skips.pop(), [[X, X]], "changes its argument"),
        (lambda _, x, seen: seen.append(x * 2) or x + 1, [[]], "changes its argument"),
        (scales, [], "State.scale as its constructor"),
        (lambda _, x: Derived(x * 2), [], "Derived.probabilities as its constructor"),
        (lambda _, x, other: x + other.x, [Rescaled(X)], "Rescaled.x is not what"),
        (lambda m, x: m.info.update(shape=x.shape) or x * 2, [], "forward changes info.shape"),
        (tags, [], "gives a tensor the attribute tag"),
        (lambda m, x: x * min(1, 100 / (1 + next(m.steps))), [], "advances an iterator"),
    ],
)
def test_what_a_program_would_lose_is_refused(function, arguments, words):
    with pytest.raises(CaptureError, match=words):
        planned(Function(function, steps=itertools.count(), info={}), X, *arguments)


class Features(nn.Module):
    def forward(self, features, state=None, skips=None):
        features["pooled"] = features.pop("x").mean(1) + skips.pop()[:, 0]
        state.h = state.h * 2
        return features, (state, skips)


def test_an_argument_that_is_returned_has_its_changes(tmp_path, device, strict):
    def arguments(device):
        x = X.to(device)
        return {"x": x, "mask": x > 0}, State(x + 1), [x + 2, x + 3]

    original, drop_in = stitch(tmp_path, Features(), *arguments("cpu")).instances(device)
    wanted = original(*arguments(device))
    for by_name in (False, True, False):
        features, state, skips = arguments(device)
        mask, named = features["mask"], {"skips": skips, "state": state}
        result = drop_in(features, **named) if by_name else drop_in(features, state, skips)
        assert result[0] is features and result[1][0] is state and result[1][1] is skips
        assert_matches(result, wanted)
        assert features["mask"] is mask


class Picks(nn.Module):
    def forward(self, a, b):
        return a, a + b


def test_the_order_of_keywords_changes_no_result(tmp_path, strict):
    a, b = X, X + 1
    _, drop_in = stitch(tmp_path, Picks(), a, b).instances()
    for keywords in [{"a": a, "b": b}] * 3 + [{"b": b, "a": a}] * 3:
        assert drop_in(**keywords)[0] is a


def with_attribute(tensor, name, value):
    setattr(tensor := tensor.clone(), name, value)
    return tensor


def rescaled():
    (state := State(X)).scale = 3.0
    return state


@pytest.mark.parametrize(
    ("function", "usual", "other", "words"),
    [
        (lambda _, q, k: q * 2 if k is q else q + k, [X, X + 1], [X, X], "passed twice"),
        (lambda _, xs: xs[0] * (1 + isinstance(xs, tuple)), [[X]], [(X,)], "does not compute"),
        (lambda _, x, at: x[at] * 2, [X, [0, 1]], [X, (0, 1)], "does not compute"),
        (lambda _, b: b.x * b.options.gain, [Batch(X)], [with_gain(3.0)], "Batch.options"),
        (
            lambda _, parts: torch.cat([*parts.values()]),
            [OrderedDict(a=X, b=X + 1)],
            [OrderedDict(b=X + 1, a=X)],
            "is not a OrderedDict with",
        ),
        (
            lambda _, states: [each.update(h=each["h"] + 1) for each in states] and states,
            [[{"h": X}, {"h": X + 1}]],
            [[{"h": X}] * 2],
            "passed twice",
        ),
        (lambda _, state: state.h * state.scale, [State(X)], [rescaled()], "State.scale"),
        (
            lambda _, x: x * getattr(x, "gain", 2),
            [X],
            [with_attribute(X, "gain", 3)],
            "has gain",
        ),
        (
            lambda _, x: x * (2 + x.requires_grad),
            [X],
            [with_attribute(X, "requires_grad", True)],
            "has requires_grad",
        ),
    ],
)
def test_a_call_that_forward_tells_apart_is_noticed(
    function, usual, other, words, tmp_path, strict
):
    original, drop_in = stitch(tmp_path, Function(function), *usual).instances()
    for _ in range(2):
        for _ in range(3):
            assert_matches(drop_in(*copy.deepcopy(usual)), original(*copy.deepcopy(usual)))
        with pytest.raises(StitchError, match=words):
            drop_in(*other)


def test_a_tensor_twice_or_a_tuple_is_served_where_it_changes_nothing(tmp_path, strict):
    heads = nn.MultiheadAttention(4, 2, batch_first=True)
    module = Function(lambda m, xs: m.heads(*xs)[0], heads=heads)
    x = torch.randn(2, 3, 4)
    original, drop_in = stitch(tmp_path, module, [x, x + 1, x + 2]).instances()
    for given in ([x, x, x], (x + 1, x, x)):
        assert_matches(drop_in(given), original(given))


@functools.lru_cache
def setting(name):
    return CONFIG[name]


def clear_setting(_, monkeypatch):
    monkeypatch.setitem(CONFIG, "gain", 5.0)
    setting.cache_clear()
    setting("gain")


def set_data(module, _):
    module.w.data = module.w.data.double()


CHANGES = {
    "a cache": (lambda _, x: x * setting("gain"), clear_setting),
    "a level": (
        lambda _, x: x * (2 + LOG.isEnabledFor(logging.DEBUG)),
        lambda *_: LOG.setLevel(logging.DEBUG),
    ),
    "a gradient": (
        lambda m, x: x * (m.w if m.w.grad is None else m.w - m.w.grad),
        lambda m, _: setattr(m.w, "grad", torch.ones(4)),
    ),
    "type_as": (lambda m, x: x.type_as(m.w) / 3, lambda m, _: m.double()),
    "to": (lambda m, x: x.to(m.w) / 3, set_data),
    "ones_like": (lambda m, x: x + torch.ones_like(m.w), set_data),
    "element_size": (lambda m, x: x * m.w.element_size(), set_data),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_noticed(name, tmp_path, strict, monkeypatch):
    function, change = CHANGES[name]
    LOG.setLevel(logging.WARNING)
    setting.cache_clear()
    setting("gain")
    original, drop_in = stitch(tmp_path, Function(function, w=torch.randn(4)), X).instances()
    for _ in range(3):
        assert_matches(drop_in(X), original(X))
    change(drop_in, monkeypatch)
    with pytest.raises(StitchError, match="does not compute"):
        drop_in(X)


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(2, 4))
        self.register_buffer("older", torch.zeros(2, 4))
        self.total = torch.zeros(2, 4)

    def forward(self, x):
        y, older = x - self.last, self.older
        self.last, self.older = x, self.last
        self.total = self.total / 2 + y
        return y + self.total, older


@pytest.mark.parametrize("is_part", [False, True])
def test_state_may_be_replaced_by_any_tensor_at_any_depth(is_part, tmp_path, strict):
    module = Function(lambda m, x: m.delay(x), delay=Delay()) if is_part else Delay()
    original, drop_in = stitch(tmp_path, module, X).instances()
    for _ in range(4):
        x = torch.randn(2, 4)
        assert_matches(drop_in(x), original(x))
        assert (drop_in.delay if is_part else drop_in).last is x


class Centres(nn.Module):
    def forward(self, x, mean=X[0]):
        return x - mean


def test_a_tensor_that_is_a_default_is_no_constant(tmp_path, strict):
    original, drop_in = stitch(tmp_path, Centres(), X).instances()
    for given in ([X], [X, X[1]], [X]):
        assert_matches(drop_in(*given), original(*given))


def test_an_attribute_of_an_arguments_class_is_watched(tmp_path, strict, monkeypatch):
    _, drop_in = stitch(tmp_path, Function(lambda _, b: b.x / b.temperature), Batch(X)).instances()
    assert_matches(drop_in(Batch(X)), X / 2)
    monkeypatch.setattr(Batch, "temperature", 4.0)
    with pytest.raises(StitchError, match=r"temperature is 4\.0"):
        drop_in(Batch(X))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_flag_that_is_set_once_is_set(threads, tmp_path, strict, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: threads)
    module = Function(lambda m, x: m.state.update(is_fresh=False) or x * 2, state={})
    _, drop_in = stitch(tmp_path, module, X).instances()
    for _ in range(4):
        drop_in.state["is_fresh"] = True
        assert_matches(drop_in(X), X * 2)
        assert drop_in.state == {"is_fresh": False}


def steps(m, x):
    old = m.h.add_(x)
    m.h = m.h * 2
    m.copied.mul_(2)
    m.copied = m.copied.clone()
    return m.h + m.copied, old


@pytest.mark.parametrize("is_part", [False, True])
def test_state_that_is_written_and_then_replaced_keeps_the_write(is_part, tmp_path, strict, device):
    module = Function(steps)
    module.h, module.copied = torch.zeros(2, 4), nn.Buffer(torch.ones(2, 4))
    module = Function(lambda m, x: m.part(x), part=module) if is_part else module
    seen = []
    for each in stitch(tmp_path, module, X).instances(device):
        owner, held = each.part if is_part else each, []
        owner.h = owner.h.to(device)
        for _ in range(3):
            held += owner.h, owner.copied
            total, old = each(X.to(device))
            assert old is held[-2]
        seen.append((total, held))
    assert_matches(*seen)


@pytest.mark.parametrize(
    "function", [lambda m, x: x + m.a.add_(1), lambda m, x: setattr(m, "b", m.a + 1) or x * 2]
)
def test_state_under_two_names_is_refused(function):
    module = Function(function)
    module.a = module.b = nn.Buffer(torch.zeros(4))
    with pytest.raises(CaptureError, match="holds as both a and b"):
        planned(module, X)


def test_shapes_and_lasting_containers_are_returned_as_they_are(tmp_path, strict):
    def function(m, x):
        parts = [x * 2, x[0].shape]
        return x.shape, m.labels, {"all": m.table}, parts, parts

    module = Function(function, labels=["cat"], w=torch.randn(4))
    module.table = {"w": module.w}
    _, drop_in = stitch(tmp_path, module, X).instances()
    for rows in (2, 2, 2, 2, 1):
        shape, labels, tables, parts, again = drop_in(X[:rows])
        assert (shape.numel(), parts[1].numel()) == (rows * 4, 4)
        assert labels is drop_in.labels and tables["all"] is drop_in.table and parts is again
        assert drop_in.table["w"] is drop_in.w
