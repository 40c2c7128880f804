"""What a benchmark run finds, and its totals. Free of torch."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stitch_agents.jobs import Finding, Measured

PEERS = (
    *("eager", "eager_graph", "compile", "compile_frozen_graph"),
    *("compile_frozen_replay", "max_autotune_replay"),
)
OURS = ("stitch", "stitch_graph")
BEST = "best"


def is_graph(setting: str) -> bool:
    return setting.endswith(("graph", "replay"))


def _ratio(ms: Mapping[str, float], peers: Sequence[str]) -> float | None:
    """Each side has its best setting. Ours may be replayed from a graph only where theirs is."""
    timed = [peer for peer in peers if peer in ms]
    ours = [ms[name] for name in (OURS if any(map(is_graph, timed)) else OURS[:1]) if name in ms]
    return min(ms[peer] for peer in timed) / min(ours) if timed and ours else None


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

    def has_tried(self, peers: Sequence[str]) -> bool:
        return all(peer in self.measured.ms or peer in self.measured.failures for peer in peers)

    @property
    def memory(self) -> float | None:
        """Stitch's peak over eager's, with its prepared weights if the row has them."""
        peaks = self.measured.peak_mb
        return (peaks["stitch"] + peaks.get("prepared", 0)) / peaks["eager"] if peaks else None

    def speedup(self, peer: str) -> float | None:
        """The lower of the ratios from an idle GPU and with calls queued."""
        peers = PEERS if peer == BEST else [peer]
        ratios = (_ratio(ms, peers) for ms in (self.measured.ms, self.measured.queued_ms))
        return min(filter(None, ratios), default=None) if self.correct else None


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
