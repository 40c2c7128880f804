"""What a generated module needs at run time.

The names in `__all__` are public. They are imported on first use, so that the modules which need no
torch (`toolchain`, `build`, `record`) can be imported without it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stitch_runtime.errors import FallbackWarning, StitchError

if TYPE_CHECKING:
    from stitch_runtime.dropin import fallbacks, freeze, load, refresh, swap, tune

__all__ = [
    "FallbackWarning",
    "StitchError",
    "fallbacks",
    "freeze",
    "load",
    "refresh",
    "swap",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("stitch_runtime.dropin"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
