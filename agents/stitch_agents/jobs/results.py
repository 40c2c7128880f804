"""What a worker answers."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from stitch_agents.jobs.findings import Finding, Status
from stitch_agents.jobs.graph import Graph
from stitch_agents.jobs.requests import Precision
from stitch_profiles.records import Profile

_OCCASIONAL = ("graph", "measured", "gain", "diff", "written")
"""Fields that are left out of the JSON where they are empty."""


@dataclass(frozen=True)
class Timing:
    """Medians and interquartile ranges of whole calls, in milliseconds."""

    ms: float
    spread_ms: float
    reference_ms: float
    reference_spread_ms: float
    speedup: float
    change: Literal["faster", "slower", "no change"]
    reliable: bool = True
    """False if another program was using the GPU meanwhile."""


@dataclass(frozen=True)
class Speedup:
    """Of a candidate over its rival, from calls that they made in turns."""

    ms: float
    rival_ms: float
    ratio: float
    low: float
    high: float
    """The ends of the ratio's confidence interval."""
    pairs: int


@dataclass(frozen=True)
class Gain:
    gpu: Speedup
    """Whole calls, queued behind other work, which hides their time on the CPU."""
    latency: Speedup
    """Whole calls on an idle GPU."""
    region: Speedup | None = None
    """Only the steps that differ, queued. None if all of them do."""


@dataclass(frozen=True)
class EditedSteps:
    """Steps that differ from the last job's, and have passed one trial. This is no verdict."""

    ids: tuple[str, ...]
    us: float | None = None
    """Microseconds on the GPU, for them all, at the example's size."""
    was_us: float | None = None
    """For the steps that they replace."""


@dataclass(frozen=True)
class Measured:
    """Medians in milliseconds. A peer that failed has its reason in `failures` instead."""

    ms: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    peak_mb: dict[str, float] = field(default_factory=dict)
    """Of "stitch" and "eager", with weights and inputs. The "prepared" weights come on top."""
    floor_ms: float | None = None
    torch: str = ""
    reliable: bool = True
    """False if another program used the GPU meanwhile."""
    queued_ms: dict[str, float] = field(default_factory=dict)
    """For calls queued back to back. Those in `ms` each start on an idle GPU."""


@dataclass(frozen=True)
class Result:
    status: Status
    findings: tuple[Finding, ...] = ()
    device: Literal["cuda", "host"] = "host"
    gpu: str | None = None
    precision: Precision | None = None
    error: float | None = None
    bound: float | None = None
    coverage: float | None = None
    parent_coverage: float | None = None
    """For a submodule: that of the whole model, with it swapped in."""
    trials: int = 0
    steps_checked: int = 0
    seed: int | None = None
    timing: Timing | None = None
    files: dict[str, str] | None = None
    plan: tuple[str, ...] = ()
    profile: Profile | None = None
    graph: Graph | None = None
    measured: Measured | None = None
    gain: Gain | None = None
    """Over the job's rival."""
    written: dict[str, str | None] = field(default_factory=dict)
    """The `fingerprint` of each file that was published."""
    diff: str = ""
    """The hand edits that could not be carried over to a new program."""

    @property
    def correct(self) -> bool | None:
        return {Status.CORRECT: True, Status.WRONG: False}.get(self.status)

    def noting(self, *findings: Finding) -> "Result":
        return replace(self, findings=tuple(dict.fromkeys([*self.findings, *findings])))

    def to_json(self) -> dict[str, Any]:
        fields = {k: v for k, v in asdict(self).items() if v or k not in _OCCASIONAL}
        return {"correct": self.correct, **fields}
