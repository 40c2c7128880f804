"""A training's folder, and the records in it. These are stored formats."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from stitch_agents.jobs import JobError, Status
from stitch_agents.jobs.data_dir import check_format
from stitch_agents.jobs.files import fingerprint
from stitch_agents.llm.messages import Prompt
from stitch_agents.llm.records import Skill
from stitch_agents.training.recipe import Recipe, read_recipe
from stitch_runtime.support import write_atomically

FORMAT = 1

Split = Literal["train", "held-out"]
Stage = Literal["sft", "grpo"]
STAGES: tuple[Stage, ...] = ("sft", "grpo")


@dataclass(frozen=True)
class Example:
    """One prompt to the Coder, with what it takes to check any reply to it."""

    graph: str
    """The key of its problem's graph, which decides the split."""
    origin: Literal["built-in", "seeded-fault", "log"]
    skill: Skill
    system: str
    user: str
    steps: tuple[str, ...]
    blank: bool
    """The Coder is shown none of the present code."""
    problem: str | None = None
    """The folder of the module that a reply changes. Without one, replies cannot be checked."""
    cuda: str | None = None
    """The text that a reply changes, if not the built-in Coder's."""
    failed_code: str = ""
    reply: str | None = None
    """One that the Verifier passed."""
    work: str = ""
    """The key of what its steps compute."""

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.system, self.user)


def bad_folder(message: str, file: Path | None = None) -> JobError:
    return JobError.of(Status.BAD_INPUT, "bad-training", message, file)


def _lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    write_atomically({path: _lines(records)})


def read_lines(path: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise bad_folder(f"{path.name} holds a line that is not JSON: {error}.", path) from error


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def recipe_file(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def problems(self) -> Path:
        return self.path / "problems"

    @cached_property
    def recipe(self) -> Recipe:
        if not self.recipe_file.is_file():
            raise bad_folder(f"{self.path} holds no training. `stitch train init` begins one.")
        return read_recipe(self.recipe_file)

    def begin(self, recipe: Path) -> None:
        read_recipe(recipe)
        text = recipe.read_bytes()
        if self.recipe_file.exists() and self.recipe_file.read_bytes() != text:
            raise bad_folder("This folder has another recipe already.", self.recipe_file)
        write_atomically({self.recipe_file: text})

    @contextmanager
    def held(self) -> Iterator[None]:
        """By the one process that may change its data or its weights."""
        try:
            lock = FileLock(self.path / "lock").acquire(blocking=False)
        except Timeout:
            raise bad_folder(f"Another `stitch train` is at work in {self.path}.") from None
        with lock:
            yield

    def data(self) -> dict[str, Any] | None:
        """What the data set holds. None until it is complete."""
        path = self.path / "data.json"
        for summary in read_lines(path):
            check_format(path, summary.get("format", 0), FORMAT)
            return summary
        return None

    def write_data(self, splits: dict[Split, list[Example]], summary: dict[str, Any]) -> None:
        """Evaluations go with the held-out split that they were of."""
        files = {f"{split}.jsonl": _lines(map(asdict, each)) for split, each in splits.items()}
        if fingerprint(self.path / "held-out.jsonl") != fingerprint(files["held-out.jsonl"]):
            shutil.rmtree(self.path / "eval", ignore_errors=True)
        files["data.json"] = _lines([{"format": FORMAT, **summary}])
        write_atomically({self.path / name: data for name, data in files.items()})

    def examples(self, split: Split) -> list[Example]:
        if self.data() is None:
            raise bad_folder(f"{self.path} has no data yet. Run `stitch train data` first.")
        path = self.path / f"{split}.jsonl"
        try:
            return [replace(Example(**r), steps=tuple(r["steps"])) for r in read_lines(path)]
        except TypeError as error:
            raise bad_folder(f"{path.name} holds no examples: {error}.", path) from error

    def checkpoint(self, stage: Stage) -> tuple[int, Path] | None:
        """The last whole one, and its step. A trainer writes its state after the weights."""
        states = (self.path / stage).glob("checkpoint-*/trainer_state.json")
        steps = ((state.parent.name.partition("-")[2], state.parent) for state in states)
        return max(((int(step), path) for step, path in steps if step.isdecimal()), default=None)

    @property
    def has_weights(self) -> bool:
        return any(map(self.checkpoint, STAGES))

    def adapter(self, stage: Stage) -> Path:
        if (last := self.checkpoint(stage)) is None:
            raise bad_folder(f"{self.path} has no weights from `stitch train {stage}` yet.")
        return last[1]

    def metrics(self, stage: Stage) -> list[dict[str, Any]]:
        return read_lines(self.path / stage / "metrics.jsonl")

    def add_metrics(self, stage: Stage, new: dict[str, Any]) -> None:
        """In place of any from that step on, which a run did not save before it was killed."""
        earlier = [old for old in self.metrics(stage) if old["step"] < new["step"]]
        write_lines(self.path / stage / "metrics.jsonl", [*earlier, new])
