"""A fingerprint tells apart what `forward` computes, and nothing else. No program is built here."""

import contextvars
import functools
import gc
import math
import operator
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.backends.cuda import enable_flash_sdp
from torch.nn import functional

from helpers import Function
from stitch_runtime.errors import AssignmentError
from stitch_runtime.tracing import trace

X = torch.empty(5, 4)


def traced(function, x=X, **parts):
    module = Function(function, **parts).eval()
    with torch.no_grad():
        return trace(Function.forward, module, (x,), {}, varying=[5])


def fingerprint(function, x=X):
    seen = traced(function, x, w=torch.ones(4, 4), v=torch.ones(4, 4))
    assert seen.error is None
    return seen.fingerprint.digest


def in_other_order(_, x):
    second, first = x.cos(), x.sin()
    x.exp()
    assert x.shape[1] == 4
    return first + second


def through(view):
    def function(_, x):
        y = x + 1
        view(y).mul_(2)
        return y

    return function


ALIKE = {
    "spelling": (lambda _, x: x.softmax(-1) + 1, lambda _, x: torch.add(torch.softmax(x, -1), 1)),
    "defaults": (lambda _, x: x.sum(1), lambda _, x: x.sum(dim=[1], keepdim=False)),
    "order, dead code and checks": (lambda _, x: x.sin() + x.cos(), in_other_order),
    "copies": (lambda _, x: x * 2, lambda _, x: x.contiguous().float().to(x.device).clone() * 2),
    "idle dropout": (lambda _, x: -x, lambda _, x: -functional.dropout(x, 0.3, False)),
    "reshapes": (lambda _, x: -x.contiguous().view(-1, 2), lambda _, x: -x.reshape(-1, 2)),
    "len": (lambda _, x: x / len(x), lambda _, x: x / x.size(0)),
}
UNLIKE = {
    "a constant": (lambda _, x: x * 2, lambda _, x: x * 2.0001),
    "the weight": (lambda m, x: x @ m.w, lambda m, x: x @ m.v),
    "a literal": (lambda _, x: x * torch.tensor([1.0]), lambda _, x: x * torch.tensor([2.0])),
    "rounding": (lambda _, x: x + 1, lambda _, x: x.half().float() + 1),
    "the result's form": (lambda _, x: {"a": -x}, lambda _, x: {"b": -x}),
    "a write to the argument": (lambda _, x: x.clone().relu_(), lambda _, x: x.relu_().clone()),
    "a write through a view": (through(lambda y: y[0]), through(lambda y: y[0].clone())),
    "one through einsum": (through(lambda y: torch.einsum("ij->ji", y)), through(torch.neg)),
    "the result's device": (lambda _, x: -x, lambda _, x: -x.to("meta")),
    "a draw that is dropped": (lambda _, x: -x, lambda _, x: (torch.rand(3), -x)[1]),
    # Each of these agrees with the other at the size that is traced.
    "a size and its value": (lambda _, x: x / x.shape[0], lambda _, x: x / 5),
    "a new branch": (lambda _, x: -x, lambda _, x: x if len(x) > 8 else -x),
    "a threshold": (
        lambda _, x: x if (x + 1).numel() / 2 > 64 else -x,
        lambda _, x: x if (x + 1).numel() / 2 > 32 else -x,
    ),
    "one in floats": (
        lambda _, x: x if 0.5 * len(x) > 8 else -x,
        lambda _, x: x if 0.5 * len(x) > 4 else -x,
    ),
    "a float on the left": (lambda _, x: -x, lambda _, x: x if max(8.5, len(x)) > 9 else -x),
    "a logarithm": (lambda _, x: -x, lambda _, x: x if math.log(x.shape[0]) > 3 else -x),
    "numpy's root": (lambda _, x: -x, lambda _, x: x if np.sqrt(len(x)) > 3 else -x),
    "a threshold on numpy's result": (
        lambda _, x: x if np.ceil(x.shape[0] / 2) > 8 else -x,
        lambda _, x: x if np.ceil(x.shape[0] / 2) > 4 else -x,
    ),
    "numpy's product": (lambda _, x: -x, lambda _, x: x if np.prod(x.shape) > 99 else -x),
    "an array": (lambda _, x: -x, lambda _, x: x if np.array(x.shape, int)[0] > 9 else -x),
    "a method": (lambda _, x: -x, lambda _, x: x if x.shape[0].bit_length() > 4 else -x),
    "a loop": (lambda _, x: -x, lambda _, x: sum((x for _ in range(8, len(x))), -x)),
    "a set of sizes": (lambda _, x: -x, lambda _, x: x if len(x) in {7, 9} else -x),
    "a window": (lambda _, x: -x[:32], lambda _, x: -x[:16]),
    "a minimum": (lambda _, x: x / min(len(x), 9), lambda _, x: x / min(len(x), 7)),
}


@pytest.mark.parametrize("kind", ALIKE)
def test_the_same_arithmetic_has_one_fingerprint(kind):
    assert len(set(map(fingerprint, ALIKE[kind]))) == 1


@pytest.mark.parametrize("kind", UNLIKE)
def test_other_arithmetic_has_another(kind):
    assert len(set(map(fingerprint, UNLIKE[kind]))) == 2


def test_the_layout_counts_only_where_forward_asks_for_it():
    def quiet(_, x):
        return x.contiguous().add_(1).reshape(-1)

    def asking(_, x):
        return x + x.is_contiguous()

    transposed = torch.empty(4, 5).T
    assert fingerprint(quiet) == fingerprint(quiet, transposed) and not traced(quiet).reads_layout
    assert fingerprint(asking) != fingerprint(asking, transposed) and traced(asking).reads_layout


def test_it_is_the_same_in_every_release_and_on_every_device(device):
    """A stored fingerprint must stay valid, so a change of this value needs a new record format."""

    def function(m, x):
        y = m.lstm(m.encoder(m.convolution(x).flatten(2).transpose(1, 2)))[0][:, -2:]
        y[:, 0] *= torch.tensor([1.0, 2, 3], device=x.device)
        return functional.gelu(y.reshape(len(y), -1)).softmax(-1) / x.shape[0] ** 0.5

    module = Function(
        function,
        convolution=nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        encoder=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lstm=nn.LSTM(4, 3, batch_first=True),
    )
    x = torch.empty(5, 2, 8, 8, device=device)
    with torch.no_grad():
        seen = trace(Function.forward, module.eval().to(device), (x,), {}, varying=[5])
    assert (seen.error, seen.fingerprint.digest) == (None, "c0961cf2253ac433")


CALLS = []
MASKS = {}


@functools.cache
def cached_mask(size):
    return torch.ones(size)


def test_a_trace_leaves_nothing_behind():
    def function(m, x):
        m.mean.data.add_(x.mean(0))
        return x * MASKS.setdefault("mask", torch.ones(4)) * cached_mask(4) + torch.rand(4)

    state, mean = torch.get_rng_state(), torch.zeros(4)
    assert traced(function, mean=mean).error is None
    assert not (MASKS or is_fake(cached_mask(4)) or mean.any() or "len" in globals())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trace_keeps_no_weak_reference_to_a_weight():
    module = nn.Linear(4, 4)
    gc.disable()
    try:
        seen = trace(nn.Linear.forward, module, (X,), {})
        assert seen.error is None and not weakref.getweakrefs(module.weight)
    finally:
        gc.enable()


def test_a_fixed_axis_as_long_as_one_that_varies_serves_as_an_int():
    def function(_, x):
        n = x.shape[1]
        assert isinstance(n, int) and f"{n:02}" == "05"
        return x * n.bit_length() * np.sqrt(n) * torch.LongTensor([n])

    assert traced(function, torch.empty(5, 5)).error is None


def test_a_size_that_numpy_reads_counts_beside_another_that_it_read_before():
    def before(_, x):
        return x / np.sqrt(x.shape[1]).astype(np.float32)

    def after(m, x):
        return x if np.sqrt(x.shape[0]) > 4 else before(m, x)

    assert fingerprint(before, torch.empty(5, 5)) != fingerprint(after, torch.empty(5, 5))


def test_state_in_a_global_is_refused_and_undone():
    def function(_, x):
        CALLS.append(None)
        return x if len(CALLS) > 3 else -x

    error = traced(function).error
    assert isinstance(error, AssignmentError) and "changes CALLS" in str(error) and not CALLS


def through_a_cache():
    source = {"gain": 1}
    cached = functools.cache(lambda: source["gain"])
    return cached, lambda: (source.update(gain=2), cached.cache_clear())


def through_a_getter():
    owner = types.SimpleNamespace(unnamed=1)
    getter = functools.partial(operator.attrgetter("unnamed"), owner)
    return getter, lambda: setattr(owner, "unnamed", 2)


def through_a_method():
    table = {0: 1}
    return functools.partial(table.get, 0), lambda: table.update({0: 2})


def through_a_context():
    variable = contextvars.ContextVar("gain", default=1)
    return lambda: variable.get(), lambda: variable.set(2)


def through_a_thread():
    (local := threading.local()).gain = 1
    return lambda: local.gain, lambda: setattr(local, "gain", 2)


@pytest.mark.parametrize(
    "make",
    [through_a_cache, through_a_getter, through_a_method, through_a_context, through_a_thread],
)
def test_a_value_is_guarded_however_it_is_reached(make):
    read, change = make()
    module = Function(lambda _, x: x * read())
    guards = trace(Function.forward, module, (X,), {}).guards
    assert guards.change(module) is None
    change()
    assert guards.change(module)


def test_a_size_that_becomes_text_counts_unless_it_is_printed():
    def prints(m, x):
        print("rows", len(x), f"of {x.shape}")
        print(
            "and again",
            str(len(x)),
        )
        torch._assert(x.ndim == 2, f"got {x.shape}")
        return x * 2

    assert fingerprint(prints) == fingerprint(lambda m, x: x * 2)
    for branches in (
        lambda m, x: x * (3 if str(len(x)) == "7" else 2),
        lambda m, x: x * {"rows 7": 3}.get(f"rows {x.shape[0]}", 2),
        lambda m, x: print(1) or x * (3 if "77" in repr(x.shape) else 2),
    ):
        assert fingerprint(branches) != fingerprint(prints)


@pytest.mark.parametrize(
    ("read", "flip"),
    [
        (lambda: torch.backends.cudnn.benchmark, torch._C._set_cudnn_benchmark),
        (lambda: not torch.backends.cuda.flash_sdp_enabled(), lambda on: enable_flash_sdp(not on)),
        (lambda: torch.is_anomaly_enabled(), lambda on: torch.set_anomaly_enabled(on, True)),
        (lambda: torch.is_warn_always_enabled(), torch.set_warn_always),
    ],
)
def test_a_setting_that_is_held_in_c_is_guarded(read, flip):
    module = Function(lambda m, x: x * (3 if read() else 2))
    guards = trace(Function.forward, module, (X,), {}).guards
    assert guards.change(module) is None
    flip(True)
    try:
        assert "() is " in guards.change(module)
    finally:
        flip(False)


@pytest.mark.parametrize("reads_words", [True, False])
def test_a_scripts_own_loop_has_only_its_globals_looked_at(reads_words, monkeypatch):
    monkeypatch.setattr("stitch_runtime.glance._sees_objects", lambda: reads_words)
    script = {"GAIN": 2}
    exec("def scaled(m, x): return m.fc(x) * GAIN", script)
    module = Function(script["scaled"], fc=nn.Linear(4, 4))
    guards = trace(Function.forward, module, (X,), {}).guards
    assert guards.change(module) is None
    seen, look = [], guards._first_change
    monkeypatch.setattr(guards, "_first_change", lambda place: seen.append(place) or look(place))
    for script["step"] in range(3):
        assert guards.change(module) is None
    assert len(seen) == 3 and all(place.owner is script for place in seen)
    script["GAIN"] = 3
    assert [guards.change(module), guards.change(module)] == ["the global GAIN is 3"] * 2
    script["GAIN"] = 2
    assert guards.change(module) is None
    module.fc.__class__ = nn.Identity
    assert guards.change(module) == "fc has another class"
