"""Notices a `forward` that reads the clock, or draws random numbers other than from PyTorch.

A trace would keep the one value that it saw as a constant.
"""

import pickle
import random
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.origins import is_model_file, is_users_file, model_frames, user_frame

Place = tuple[str, int]

_CLOCKS = {"time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"}
_CLOCKS |= {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
_GENERATORS = (np.random.RandomState, np.random.Generator)


def _numpy_generators(namespaces: Iterable[dict[str, Any]]) -> list[Any]:
    """The global one, and those that variables and attributes hold."""
    held = (value for names in namespaces for value in names.values())
    return [np.random.mtrand._rand, *(value for value in held if type(value) in _GENERATORS)]


def _state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


class ImpurityWatch(TorchFunctionMode):
    """Watches the Python between torch's functions, for one run of `forward`.

    Python's own generators and clocks show as calls to a profiler. NumPy's do not, and are known by
    their states. With `finds_line`, those are compared after each line, which is slow.
    """

    def __init__(self, namespaces: Iterable[dict[str, Any]], *, finds_line: bool) -> None:
        self.has_drawn = False
        self.place: Place | None = None
        """Of the first draw."""
        self.states: list[object] = []
        """Of the generators, afterwards. They are the same after each run that seeds them."""
        self._numpy = _numpy_generators(namespaces)
        self._python: dict[random.Random, None] = {}
        self._finds_line = finds_line
        self._outside: FrameType | None = None
        self._line: Place | None = None
        self._refusal: CaptureError | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)  # tracing one operator makes thousands of calls
        try:
            return func(*args, **(kwargs or {}))
        finally:
            sys.setprofile(profiler)

    def _where(self, frame: FrameType) -> Place | None:
        frames = model_frames(frame, self._outside)
        return user_frame((each.f_code.co_filename, each.f_lineno) for each in frames)

    def _is_models(self, frame: FrameType) -> bool:
        """False within an import, and for SymPy, which shuffles as it reasons about sizes."""
        frames = takewhile(lambda each: each[0] is not self._outside, traceback.walk_stack(frame))
        packages = {each.f_globals.get("__name__", "").partition(".")[0] for each, _ in frames}
        return packages.isdisjoint({"importlib", "sympy"})

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        owner, name = function.__self__, function.__qualname__.removesuffix("_ns")
        if (isinstance(owner, random.Random) or name == "urandom") and self._is_models(frame):
            self._python.update({owner: None} if isinstance(owner, random.Random) else {})
            self.has_drawn, self.place = True, self.place or self._where(frame)
        elif type(owner) is torch.Generator and function.__name__ in ("manual_seed", "set_state"):
            self._refuse("seeds PyTorch's generator", "Seed it before the call", frame)
        elif name in _CLOCKS and is_users_file(frame.f_code.co_filename) and self._is_models(frame):
            self._refuse("reads the clock", "Do that outside forward", frame)

    def _refuse(self, deed: str, advice: str, frame: FrameType) -> None:
        message = f"This line {deed}, which a CUDA program cannot do. {advice}."
        self._refusal = self._refusal or CaptureError(message, *self._where(frame) or ())

    def _on_line(self, frame: FrameType, *_: object) -> Any:
        if self.place or not is_model_file(frame.f_code.co_filename):
            return None
        if list(map(_state, self._numpy)) != self.states:
            self.place = self._line
        self._line = self._where(frame)
        return self._on_line

    @contextmanager
    def watching(self, outside: FrameType | None) -> Iterator[None]:
        self._outside, self.states = outside, list(map(_state, self._numpy))
        profiler, tracer = sys.getprofile(), sys.gettrace()
        # cProfile's own profiler cannot be put back from Python.
        profiler = profiler if callable(profiler) else None
        if self._finds_line:
            sys.settrace(self._on_line)
        sys.setprofile(self._on_call)
        try:
            with self:
                yield
        finally:
            sys.setprofile(profiler)
            if self._finds_line:
                sys.settrace(tracer)
        if self._refusal:
            raise self._refusal
        after = list(map(_state, self._numpy))
        self.has_drawn |= after != self.states
        python = (each for each in self._python if not isinstance(each, random.SystemRandom))
        self.states = [*after, *map(_state, python)]
