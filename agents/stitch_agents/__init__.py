"""The Planner, the Coder and the Verifier, and the worker processes that they run in."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stitch_agents.live import stitch, summary

__all__ = ["stitch", "summary"]


def __getattr__(name: str) -> Any:
    """On first use, since the clients import this package and must not import torch."""
    if name in __all__:
        return getattr(import_module("stitch_agents.live"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
