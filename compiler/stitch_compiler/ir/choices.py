"""A decision of the passes that timing on a GPU may overrule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stitch_compiler.ir.graph import Node


@dataclass(frozen=True)
class Candidate:
    nodes: Sequence[Node]
    """With their layouts. They are timed by themselves, on random tensors."""
    penalty: float = 0
    """Microseconds that it costs a program beyond that time, as in other kernels."""


@dataclass
class Choice:
    """One for all the places that have its key, as repeated layers do."""

    default: str
    candidates: dict[str, Candidate] = field(default_factory=dict)
    microseconds: float = 0
    """An estimate, for all those places together."""
