"""A change of what `forward` read is noticed, also in the less usual holders."""

import builtins
import ctypes
import importlib
import sys
import types
import weakref

import numpy as np
import pytest
import torch

from helpers import Function
from stitch_runtime.tracing import trace


class Settings:
    gain = 2


def assert_noticed(function, change, **parts):
    module = Function(function, **parts)
    seen = trace(Function.forward, module, (torch.empty(5, 4),), {})
    assert (seen.error, seen.guards.change(module)) == (None, None)
    change(module)
    assert seen.guards.change(module)


HOLDERS = {
    "a set": (lambda item: {item}, lambda held: next(iter(held))),
    "a key": (lambda item: {item: 1}, lambda held: next(iter(held))),
    "an array": (lambda item: np.array([item]), lambda held: held[0]),
    "a proxy": (weakref.proxy, lambda held: held),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_an_object_in(kind):
    (hold, take), settings = HOLDERS[kind], Settings()
    held = hold(settings)
    assert_noticed(lambda _, x: x * take(held).gain, lambda _: setattr(settings, "gain", 3))


@pytest.mark.parametrize("make", [bytearray, ctypes.c_float * 1])
def test_a_buffer(make):
    held = make(1)
    assert_noticed(lambda _, x: x * held[0], lambda _: held.__setitem__(0, 3))


@pytest.mark.parametrize(("owner", "name"), [(torch.special, "erf"), (torch.Tensor, "__mul__")])
def test_a_patched_function(monkeypatch, owner, name):
    def change(_):
        monkeypatch.setattr(owner, name, lambda x, *_: x)

    assert_noticed(lambda _, x: torch.special.erf(x) * 2, change)


def test_a_builtin(monkeypatch):
    monkeypatch.setattr(builtins, "GAIN", 2, raising=False)
    assert_noticed(lambda _, x: x * GAIN, lambda _: setattr(builtins, "GAIN", 3))  # noqa: F821


def by_statement():
    import made_up_settings

    return made_up_settings


@pytest.mark.parametrize(
    "find",
    [
        by_statement,
        lambda: importlib.import_module("made_up_settings"),
        lambda: sys.modules["made_up_settings"],
    ],
)
def test_a_module_that_is_loaded_anew(monkeypatch, find):
    def load(_):
        monkeypatch.setitem(sys.modules, "made_up_settings", new := types.ModuleType("new"))
        new.gain = 2

    load(None)
    assert_noticed(lambda _, x: x * find().gain, load)


@pytest.mark.parametrize("name", ["scale", "requires_grad"])
def test_an_attribute_of_a_weight(name):
    def function(m, x):
        return x * (getattr(m.w, "scale", 2) + m.w.requires_grad)

    assert_noticed(function, lambda m: setattr(m.w, name, False), w=torch.ones(1))
