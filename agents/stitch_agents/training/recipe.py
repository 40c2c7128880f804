"""A recipe: every setting of a training, from a TOML file. This is a stored format."""

import difflib
import math
import tomllib
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from stitch_agents.jobs import JobError, Precision, Status

SHIPPED = Path(__file__).with_name("recipes")

Section = TypeVar("Section")


def _within(default: Any, least: float, most: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class ModelSettings:
    name: str
    """On the Hugging Face Hub, or a folder."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    lora_rank: int = _within(16, 1)
    lora_alpha: int = _within(16, 1)
    reply_tokens: int = _within(4096, 1)
    share_prefixes: bool = False
    accelerate: tuple[str, ...] = ()
    """Flags for `accelerate launch`."""


@dataclass(frozen=True)
class DataSettings:
    synthesise: int = _within(0, 0)
    operators: tuple[str, ...] = ()
    """Names or families. By default, all."""
    shortest: int = _within(2, 1)
    longest: int = _within(5, 1)
    shapes: tuple[tuple[int, ...], ...] = ((64, 1024),)
    faults: float = _within(1.0, 0)
    """For each of the built-in Coder's replies, on average."""
    improve: bool = False
    held_out: float = _within(0.2, 0, 1)
    precision: Precision = "match"


@dataclass(frozen=True)
class RewardSettings:
    offset: float = _within(0.3, 0)
    rubric_weight: float = _within(1.0, 0, 2)
    cap: float = _within(5.0, 0)
    timeout: float = _within(120.0, 1)
    gpus: int = _within(1, 1)
    """Those that local training leaves to the Verifier."""
    judge_failure: Literal["stop", "evidence"] = "stop"


@dataclass(frozen=True)
class StageSettings:
    steps: int = _within(100, 0)
    prompts: int = _within(8, 1)
    """In each step."""
    micro_batch: int = _within(1, 1)
    learning_rate: float = _within(1e-4, 0)
    save_every: int = _within(10, 1)
    trl: dict[str, Any] = field(default_factory=dict)
    """Further arguments of TRL's `SFTConfig` or `GRPOConfig`."""


@dataclass(frozen=True)
class GrpoSettings(StageSettings):
    learning_rate: float = _within(1e-5, 0)
    rollouts: int = _within(8, 2)
    temperature: float = _within(1.0, 0.01)
    beta: float = _within(0.0, 0)
    head_start: float = _within(0.0, 0, 0.99)
    """The share of a known reply that each rollout is given, to go on from."""


@dataclass(frozen=True)
class EvalSettings:
    samples: int = _within(1, 1)
    """For each prompt."""
    batch: int = _within(8, 1)


@dataclass(frozen=True)
class Recipe:
    model: ModelSettings
    seed: int = _within(0, 0, 2**31)
    data: DataSettings = DataSettings()
    reward: RewardSettings = RewardSettings()
    sft: StageSettings = field(default_factory=StageSettings)
    grpo: GrpoSettings = field(default_factory=GrpoSettings)
    eval: EvalSettings = EvalSettings()


def _converted(value: Any, kind: Any) -> Any:
    """Raises `ValueError` with what the value should have been."""
    origin = get_origin(kind) or kind
    if origin is Literal:
        if value not in get_args(kind):
            raise ValueError(" or ".join(f'"{choice}"' for choice in get_args(kind)))
        return value
    if origin is tuple and isinstance(value, list):
        try:
            return tuple(_converted(item, get_args(kind)[0]) for item in value)
        except ValueError as error:
            raise ValueError(f"a list, in which each is {error}") from None
    if type(value) is origin or (origin is float and type(value) is int):
        return origin(value)
    words = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
    raise ValueError((words | {tuple: "a list", dict: "a table"})[origin])


def _setting(value: Any, about: Field[Any], name: str) -> Any:
    if isinstance(about.type, type) and is_dataclass(about.type):
        return _section(about.type, value, f"{name}.")
    try:
        converted = _converted(value, about.type)
        if (bounds := about.metadata.get("range")) and not bounds[0] <= converted <= bounds[1]:
            is_open = bounds[1] == math.inf
            raise ValueError(("{} or more" if is_open else "from {} to {}").format(*bounds))
    except ValueError as error:
        raise ValueError(f"{name} must be {error}, not {value!r}.") from None
    return converted


def _section(kind: type[Section], table: object, prefix: str = "") -> Section:
    if not isinstance(table, dict):
        raise ValueError(f"{prefix[:-1]} must be a table.")
    known = {about.name.replace("_", "-"): about for about in fields(kind)}  # type: ignore[arg-type]
    for key in sorted(table.keys() - known):
        (nearest,) = difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise ValueError(f"There is no setting {prefix}{key}. Did you mean {prefix}{nearest}?")
    for key, about in known.items():
        if key not in table and about.default is about.default_factory is MISSING:
            raise ValueError(f"{prefix}{key} is missing.")
    return kind(**{known[k].name: _setting(v, known[k], prefix + k) for k, v in table.items()})


def _check(recipe: Recipe) -> None:
    if recipe.data.shortest > recipe.data.longest:
        raise ValueError("data.shortest is more than data.longest.")
    if not (recipe.data.shapes and all(s and min(s) > 0 for s in recipe.data.shapes)):
        raise ValueError("data.shapes must hold one shape or more, with sizes of 1 or more.")


def read_recipe(path: Path) -> Recipe:
    try:
        recipe = _section(Recipe, tomllib.loads(path.read_text("utf-8-sig")))
        _check(recipe)
    except (OSError, tomllib.TOMLDecodeError, UnicodeError) as error:
        message = f"{path.name} cannot be read: {error}."
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message, path) from error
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
