"""A recipe: every setting of a training, from a TOML file. This is a stored format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from stitch_agents.jobs import JobError, Precision, Status
from stitch_agents.jobs.tables import Table, check, read_toml

SHIPPED = Path(__file__).with_name("recipes")
Slowdown = Literal["twice", "wait", "memset", "few-threads", "unfused"]


@dataclass(frozen=True)
class ModelSettings(Table):
    name: str
    """On the Hugging Face Hub, or a folder."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    lora_rank: Annotated[int, Field(ge=1)] = 16
    lora_alpha: Annotated[int, Field(ge=1)] = 16
    reply_tokens: Annotated[int, Field(ge=1)] = 4096
    share_prefixes: bool = False
    accelerate: tuple[str, ...] = ()
    """Flags for `accelerate launch`."""


@dataclass(frozen=True)
class DataSettings(Table):
    synthesise: Annotated[int, Field(ge=0)] = 0
    operators: tuple[str, ...] = ()
    """Names or families. By default, all."""
    shortest: Annotated[int, Field(ge=1)] = 2
    longest: Annotated[int, Field(ge=1)] = 5
    shapes: tuple[tuple[int, ...], ...] = ((64, 1024),)
    faults: Annotated[float, Field(ge=0)] = 1.0
    """For each of the built-in Coder's replies, on average."""
    slowdowns: Annotated[float, Field(ge=0)] = 0.0
    """Likewise. Only a GPU can show that one is slower."""
    slowdown_kinds: tuple[Slowdown, ...] = get_args(Slowdown)
    improve: bool = False
    held_out: Annotated[float, Field(ge=0, le=1)] = 0.2
    precision: Precision = "match"


@dataclass(frozen=True)
class RewardSettings(Table):
    offset: Annotated[float, Field(ge=0)] = 0.3
    rubric_weight: Annotated[float, Field(ge=0, le=2)] = 1.0
    cap: Annotated[float, Field(ge=0)] = 5.0
    timeout: Annotated[float, Field(ge=1)] = 120.0
    gpus: Annotated[int, Field(ge=1)] = 1
    """Those that local training leaves to the Verifier."""
    jobs: Annotated[int, Field(ge=1)] | None = None
    """Side by side on each of those. By default, they fill the cores."""
    judge_failure: Literal["stop", "evidence"] = "stop"


@dataclass(frozen=True)
class StageSettings(Table):
    steps: Annotated[int, Field(ge=0)] = 100
    prompts: Annotated[int, Field(ge=1)] = 8
    """In each step."""
    micro_batch: Annotated[int, Field(ge=1)] = 1
    learning_rate: Annotated[float, Field(ge=0)] = 1e-4
    save_every: Annotated[int, Field(ge=1)] = 10
    trl: dict[str, Any] = field(default_factory=dict)
    """Further arguments of TRL's `SFTConfig` or `GRPOConfig`."""


@dataclass(frozen=True)
class SftSettings(StageSettings):
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Of the training problems. Below 1, GRPO gets only prompts whose replies were not taught."""


@dataclass(frozen=True)
class GrpoSettings(StageSettings):
    learning_rate: Annotated[float, Field(ge=0)] = 1e-5
    rollouts: Annotated[int, Field(ge=2)] = 8
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    beta: Annotated[float, Field(ge=0)] = 0.0
    head_start: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """The share of a known reply that each rollout is given, to go on from."""


@dataclass(frozen=True)
class EvalSettings(Table):
    samples: Annotated[int, Field(ge=1)] = 1
    """For each prompt."""
    batch: Annotated[int, Field(ge=1)] = 8


@dataclass(frozen=True)
class Recipe(Table):
    model: ModelSettings
    seed: Annotated[int, Field(ge=0, le=2**31)] = 0
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    sft: SftSettings = field(default_factory=SftSettings)
    grpo: GrpoSettings = field(default_factory=GrpoSettings)
    eval: EvalSettings = EvalSettings()


def _check(recipe: Recipe) -> None:
    if recipe.data.shortest > recipe.data.longest:
        raise ValueError("data.shortest is more than data.longest.")
    if not (recipe.data.shapes and all(s and min(s) > 0 for s in recipe.data.shapes)):
        raise ValueError("data.shapes must hold one shape or more, with sizes of 1 or more.")


def read_recipe(path: Path) -> Recipe:
    try:
        recipe = check(Recipe, read_toml(path, "bad-recipe"))
        _check(recipe)
    except ValueError as error:
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", str(error), path) from error
    return recipe


def find_recipe(name: str) -> Path:
    """A file, or the name of a recipe that comes with Stitch."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    if Path(name).is_file():
        return Path(name).resolve()
    if name not in shipped:
        message = f"There is no recipe {name!r}. Name a file, or one of: {', '.join(shipped)}."
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message)
    return shipped[name]
