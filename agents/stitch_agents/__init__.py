"""The Planner, the Coder and the Verifier, and the worker processes that they run in."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stitch_agents.live import stitch

__all__ = ["stitch"]


def __getattr__(name: str) -> Any:
    """On first use, since the clients import this package and must not import torch."""
    if name == "stitch":
        return import_module("stitch_agents.live").stitch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
