"""What a client asks of a worker."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Discriminator

from stitch_agents.jobs.targets import Target

Precision = Literal["match", "fast"]

RAW_CAPTURE = ".nsys-rep"


@dataclass(frozen=True)
class DeclaredPair:
    """A hand-written candidate and its reference, as `[[tool.stitch.pairs]]` names them."""

    reference: Target
    candidate: Target
    file: str
    line: int
    """Where it is declared. Its build runs in that file's folder."""
    inputs: Target | None = None
    sources: list[str] = field(default_factory=list)
    build: str | None = None


@dataclass(frozen=True)
class Settings:
    """What `[tool.stitch]` can set, for one target."""

    inputs: Target | None = None
    timeout: float = 120
    """Seconds for one call of the candidate. Imports and builds get five times that."""
    memory_limit_gb: float | None = None
    """Host memory for one worker. By default, four fifths of the machine's."""
    environment: dict[str, str] = field(default_factory=dict)
    """Variables that workers get besides the usual ones."""
    dynamic: list[str] = field(default_factory=list)
    """Further sizes to set at run time, each as `ARGUMENT:AXIS`."""
    pairs: list[DeclaredPair] = field(default_factory=list)
    """Those whose reference is this target."""


@dataclass(frozen=True)
class Serving:
    """Which part of the model is called, and in which mode."""

    training: bool = False
    autocast: str | None = None
    """The name of a dtype."""
    submodule: str | None = None
    """A path pattern or a class name."""


@dataclass(frozen=True)
class Run:
    """Generates a module, verifies it, and writes it if it passes."""

    force: bool = False
    """Replace the hand edits that cannot be carried over, and keep a copy of them."""
    kernelbench: bool = False
    wrapper_name: str | None = None
    """In place of the one that follows from the file and the class."""
    requires_axes: bool = False
    """Each of `Settings.dynamic` was given for this model, so one that it lacks is an error."""
    survey: bool = True
    """Profile the original, to order the plan."""
    timed: bool = True
    tuned: bool = True
    carries_edits: bool = True
    command: Literal["run"] = "run"


@dataclass(frozen=True)
class Rival:
    """A verified program of the same original, to time beside the candidate."""

    target: Target
    changed: tuple[str, ...] = ()
    """The steps that both have, with different code."""
    job: "Job | None" = None
    """For the user's own CUDA, the job that verifies it. Two copies of that may clash in one
    process, by their modules' or their operators' names, so it gets another."""


@dataclass(frozen=True)
class Verify:
    """Judges the candidate, or else the generated module as it is on disk."""

    sanitize: bool = False
    trusted_cuda: str | None = None
    """For a language model's edit: the user's own text. The edit may need no other symbols."""
    rival: Rival | None = None
    keep_seconds: float = 0
    """For how long the worker then waits for another such job on the same original, with its
    import, its capture and its references. Jobs without a seed share one for as long."""
    edits_first: bool = False
    """With `keep_seconds`: check and time the steps that differ from the last job's first."""
    profiled: bool = False
    """On a GPU, a generated module that passes is profiled too, by profilers that start at once."""
    profiles_next: bool = False
    """With `keep_seconds`: profilers get ready for the next job, as after one that is profiled."""
    command: Literal["verify"] = "verify"


@dataclass(frozen=True)
class Build:
    """Compiles, and runs nothing that it builds."""

    command: Literal["build"] = "build"


@dataclass(frozen=True)
class Bundle:
    """Writes a generated module's libraries and weights to one folder, for use without Python."""

    wrapper: str
    folder: str
    libraries: dict[str, str]
    """By architecture."""
    command: Literal["bundle"] = "bundle"


@dataclass(frozen=True)
class Profiling:
    """Says where the GPU's time goes."""

    capture: str | None = None
    """The absolute path of a capture to read, in place of running anything."""
    save: str | None = None
    """Where to keep the capture: what Stitch reads as .sqlite, or all of it as .nsys-rep."""
    tool: Literal["nsys", "cupti"] | None = None
    """By default nsys, and CUPTI where that does not work."""
    kernels: int = 3
    """How many of each run's dominant kernels Nsight Compute examines."""
    steps: tuple[str, ...] = ()
    """Whose kernels it examines first."""
    original: bool = True
    """Whether to profile the original too, where there is a generated module or a candidate."""
    keep_warm_up: bool = False
    """For a whole program. A module's warm-up is always left out."""
    command: Literal["profile"] = "profile"


@dataclass(frozen=True)
class Bench:
    """Times the candidate beside these stock PyTorch settings."""

    peers: tuple[str, ...]
    command: Literal["bench"] = "bench"


@dataclass(frozen=True)
class Describe:
    """Lists the original's operators."""

    probe: bool = False
    """Refuse a model whose output is unstable, or ignores its input."""
    command: Literal["describe"] = "describe"


Request = Run | Verify | Build | Bundle | Profiling | Bench | Describe


@dataclass(frozen=True)
class Job:
    request: Annotated[Request, Discriminator("command")]
    target: Target
    folder: str
    """The working directory."""
    settings: Settings = field(default_factory=Settings)
    candidate: Target | None = None
    out: str | None = None
    precision: Precision | None = None
    """By default `match`, or for a generated module whatever it records."""
    seed: int | None = None
    sandbox: bool = False
    serving: Serving = field(default_factory=Serving)
    keeps_lengths: bool = False
    """For a graph of Dynamo's. Open no other axes, and try no lengths but the examples'. At others
    an index could be out of range, and on a GPU that ends the worker."""
    crowded: bool = False
    """One of many that fill the cores. It does the least work, rather than start any early."""
    seen: dict[str, str | None] = field(default_factory=dict)
    """The `fingerprint` of files as the job began. It writes nothing once one has changed."""

    @property
    def rival(self) -> Rival | None:
        return self.request.rival if isinstance(self.request, Verify) else None

    @property
    def keep_seconds(self) -> float:
        """A declared pair's build can change its reference, so nothing is kept for it."""
        request, is_declared = self.request, bool(self.settings.pairs)
        return request.keep_seconds if isinstance(request, Verify) and not is_declared else 0
