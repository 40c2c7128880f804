"""Choices as data. The passes' rules give the defaults, and the Planner may time the rest."""

from collections.abc import Mapping

from stitch_compiler.ir.choices import Candidate, Choice
from stitch_compiler.ir.graph import Graph
from stitch_compiler.options import Options


def choose(
    graph: Graph,
    options: Options,
    key: str,
    candidates: Mapping[str, Candidate],
    default: str,
    microseconds: float,
) -> str:
    """The candidate that was measured to be fastest, or else the default.

    `key` has all that their times depend on, since a winner serves every program on its GPU.
    """
    choice = graph.choices.setdefault(key, Choice(default, {**candidates}))
    choice.microseconds += microseconds
    winner = options.winners.get(key, choice.default)
    return winner if winner in candidates else default
