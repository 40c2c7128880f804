"""A profile, as the Planner, the Verifier, the terminal and the editor all see it. Free of torch.

Times are milliseconds for one call of `forward`, or for the whole of a program.
"""

from dataclasses import dataclass
from typing import Literal

FORMAT = 1

Tool = Literal["nsys", "cupti", "ncu", "estimate"]
Label = Literal["original", "stitched", "candidate", "program"]
Kind = Literal["kernel", "copy", "sync", "gap", "estimate"]
Bound = Literal["memory", "compute", "latency"]

TO_DEVICE, TO_HOST, GRAPH = "copy to the GPU", "copy to the host", "CUDA graph"
"""The names of GPU work that has no kernel's name."""


class ProfileError(Exception):
    """A capture cannot be made or read. The message says why, to the user."""


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int
    """Counted from 1."""


@dataclass(frozen=True)
class Work:
    """What a line or a step has to do, counted from its tensors' shapes."""

    flops: float
    bytes: float
    """Read and written by its operators, each on its own."""
    least_bytes: float
    """The same, if its operators were one kernel."""
    arithmetic: str = "float32"
    """What its matmuls may run in: "float64", "float32", "tf32" or "half". Else "scalar"."""
    operators: tuple[str, ...] = ()
    """With their shapes, as in `addmm([704], [1024, 256], [256, 704])`."""


@dataclass(frozen=True)
class HotLine:
    """A line of CUDA source, as Nsight Compute saw it. Shares are from 0 to 1."""

    place: Place
    share: float
    """Of the kernel's samples."""
    uncoalesced: float = 0
    """The share of the kernel's global memory sectors that this line fetches in vain."""
    bank_conflicts: float = 0
    """The share of the kernel's shared memory wavefronts that this line's conflicts cause."""
    spills: int = 0


@dataclass(frozen=True)
class Counters:
    """Nsight Compute's view of one launch. Shares are from 0 to 1."""

    bound: Bound
    compute: float
    """The share of peak."""
    memory: float
    """Of the busiest part of the memory system, caches included."""
    dram: float = 0
    occupancy: float | None = None
    registers: int | None = None
    waves: float | None = None
    """How many times the grid fills the GPU."""
    spills: int = 0
    """Executed loads and stores of local memory."""
    uncoalesced: float = 0
    bank_conflicts: float = 0
    lines: tuple[HotLine, ...] = ()
    """Hottest first."""


@dataclass(frozen=True)
class Kernel:
    name: str
    ms: float
    count: float
    definition: Place | None = None
    """Its `__global__`, where that is in the workspace."""
    counters: Counters | None = None


@dataclass(frozen=True)
class Hotspot:
    """One kind of cost, of one line within one submodule or step.

    A "sync" is the idle GPU time after the host waited, and a "gap" is idle time while the host
    was still getting to this line's launch.
    """

    kind: Kind
    ms: float
    share: float
    """Of the sum of the run's hotspots, which is its `ms` unless kernels ran side by side."""
    count: float
    place: Place | None = None
    """The Python line."""
    module: str = ""
    step: str | None = None
    cuda: Place | None = None
    """The `__global__` of its main kernel, or else the step's library call."""
    kernels: tuple[Kernel, ...] = ()
    """Longest first. For a copy, the directions."""
    work: Work | None = None
    floor_ms: float | None = None
    """The least time for `work` on this GPU."""
    cause: str = ""
    """A stable code for why it is slow, such as "uncoalesced" or "host-sync"."""
    action: str = ""
    saving_ms: float = 0
    """The most that `action` could save."""

    @property
    def counters(self) -> Counters | None:
        return next((kernel.counters for kernel in self.kernels if kernel.counters), None)

    @property
    def culprit(self) -> Place | None:
        """The line of CUDA that does most of the harm that `cause` names, or else `cuda`."""
        field = self.cause.replace("-", "_")
        lines = self.counters.lines if self.counters else ()
        guilty = [line for line in lines if getattr(line, field, 0)]
        return max(guilty, key=lambda line: getattr(line, field)).place if guilty else self.cuda


@dataclass(frozen=True)
class Span:
    """A stretch of GPU work on the timeline."""

    start_ms: float
    ms: float
    name: str
    hotspot: int
    """An index into the run's hotspots."""


@dataclass(frozen=True)
class Run:
    label: Label
    calls: int
    """How many calls were averaged."""
    ms: float
    """From the start of a call to the end of its GPU work."""
    kernel_ms: float
    idle_ms: float
    attributed: float
    """The share of kernel time that has a line."""
    hotspots: tuple[Hotspot, ...]
    """Longest first."""
    timeline: tuple[Span, ...] = ()
    """One typical call."""
    recorded_ms: float | None = None
    """`ms` under the profiler, where idle times were scaled down to a call without it."""
    warm_up_ms: float = 0
    """A program's kernel time that was left out."""
    device: int | None = None
    """Which GPU, where the capture has several. Each has a run of its own."""

    @property
    def name(self) -> str:
        return self.label.capitalize() + f" on GPU {self.device}" * (self.device is not None)


@dataclass(frozen=True)
class Gpu:
    """Dense peak rates, in TFLOP/s and GB/s."""

    name: str
    bandwidth: float
    float64: float
    float32: float
    tf32: float
    half: float
    source: str


@dataclass(frozen=True)
class Profile:
    tool: Tool
    card: Gpu | None
    runs: tuple[Run, ...]
    """The original first, and then its generated module or the candidate."""
    notes: tuple[str, ...] = ()
    """What is missing from this profile, and how to get it."""
    format: int = FORMAT
    changed_files: tuple[str, ...] = ()
    """Those that no longer have the text that was captured."""

    def run(self, *labels: Label) -> Run | None:
        return next((run for run in self.runs if run.label in labels), None)

    def __post_init__(self) -> None:
        if self.format > FORMAT:
            raise ProfileError(f"This profile has format {self.format}. Upgrade stitch-ls.")
