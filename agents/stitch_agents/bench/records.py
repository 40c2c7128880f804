"""What a benchmark run finds, and its totals. Free of torch."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stitch_agents.jobs import Finding, Measured

PEERS = ("eager", "eager_graph", "compile", "compile_frozen_graph")
BEST = "best"


@dataclass(frozen=True)
class Row:
    problem: str
    key: str
    """Of the problem's text, the settings and Stitch's own code. A row lasts while this does."""
    peers_key: str
    """Of what the peers' times depend on."""
    correct: bool | None
    error: float | None
    bound: float | None
    coverage: float | None
    stitch_seconds: float
    gpu: str | None
    findings: list[Finding]
    measured: Measured = field(default_factory=Measured)
    side_by_side: bool = False
    """The peers were timed in the same process as Stitch, and not taken from an earlier run."""
    pair: str | None = None
    """The wrapper's path, from the folder of the results."""

    def peer_ms(self, peer: str) -> float | None:
        ms = self.measured.ms
        return (
            min((ms[p] for p in PEERS if p in ms), default=None) if peer == BEST else ms.get(peer)
        )

    def has_tried(self, peers: Sequence[str]) -> bool:
        return all(peer in self.measured.ms or peer in self.measured.failures for peer in peers)

    def speedup(self, peer: str) -> float | None:
        ours, theirs = self.measured.ms.get("stitch"), self.peer_ms(peer)
        return theirs / ours if self.correct and ours and theirs else None


def _against(rows: Sequence[Row], peer: str) -> dict[str, Any]:
    """A problem that Stitch failed counts as not faster, and leaves the mean undefined."""
    known = [ratio for row in rows if (ratio := row.speedup(peer))]
    has_failed = any(not (row.correct and "stitch" in row.measured.ms) for row in rows)
    return {
        "geometric_mean": None if has_failed or not known else statistics.geometric_mean(known),
        "faster": sum(ratio > 1 for ratio in known) / len(rows),
        "compared": len(known),
        "least": min(known, default=None),
    }


def totals(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "problems": len(rows),
        "correct": sum(row.correct is True for row in rows),
        "whole": sum(row.correct is True and row.coverage == 1 for row in rows),
        "median_stitch_seconds": statistics.median(row.stitch_seconds for row in rows),
        "side_by_side": all(row.side_by_side for row in rows),
        "against": {peer: _against(rows, peer) for peer in (*PEERS, BEST)},
    }
