"""Settings that are held in C, such as `cudnn.benchmark`, and that only their getters tell."""

import re
import sys
from types import BuiltinFunctionType
from typing import Any

from stitch_runtime.tracing.guards import PLAIN, Computed

_GETTER = re.compile(r"_?(get|is|are)_\w+|\w+_enabled")
_CHECKED_ELSEWHERE = re.compile(
    r"grad|inference|autocast|default_dtype|cudnn_enabled|deterministic_algorithms$"
    r"|tracing|torch_function|dispatch|functorch|_mode$|stream|rng"
)
"""By `requirements.py`, in each call. Or a trace itself changes them, or they are no setting."""


def is_getter(function: object) -> bool:
    """By its name, since only a call could tell more."""
    if type(function) is not BuiltinFunctionType:
        return False
    name, package = function.__name__, (function.__module__ or "builtins").partition(".")[0]
    is_named = _GETTER.fullmatch(name) and not _CHECKED_ELSEWHERE.search(name)
    return bool(is_named) and package not in sys.stdlib_module_names


def guard_of(getter: Any) -> Computed | None:
    """None unless it takes no argument and gives the same plain value each time."""

    def read() -> object:
        try:
            return getter()
        except Exception as error:  # as PyTorch's old TF32 getters do once the new ones are used
            return type(error)

    place = Computed(f"{getter.__name__.lstrip('_')}()", read)
    return place if isinstance(place.saved[None], PLAIN) and not place.changes() else None
