"""`stitch train`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from stitch_agents.jobs import JobError, Result, Status
from stitch_server.commands.common import JsonOption
from stitch_server.commands.optimize import BaseUrlOption, RayOption, interruptible
from stitch_server.terminal import plain, short, show_finding, showing_progress

if TYPE_CHECKING:
    from stitch_agents.training.folder import Stage
    from stitch_agents.training.pipeline import Pipeline

train = typer.Typer(help="Train a Coder of your own.", rich_markup_mode=None)


class Weights(StrEnum):
    base = "base"
    sft = "sft"
    grpo = "grpo"


FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The training's folder.")]
RecipeOption = Annotated[
    str, typer.Option("--recipe", metavar="RECIPE", help="small, gpu, paper, or a TOML file.")
]
ProblemsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH]...", help="Problems, or folders of them.")
]
LogsOption = Annotated[
    list[str] | None,
    typer.Option("--log", metavar="RUN", help="A run of stitch optimize, or all. Repeatable."),
]
JudgeOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A model that scores the rubric.")
]


_GAIN = (
    "GRPO against the warm start, {skill}: {before:.1%} to {after:.1%} succeed, on {problems} "
    "problems. The change is {low:+.1%} to {high:+.1%}, at 95% confidence."
)


def _rates(totals: dict[str, Any]) -> list[str]:
    counts = (totals[name] for name in ("built", "passed", "cheated", "undecided"))
    rates = (f"{count} ({count / totals['samples']:.0%})" for count in counts)
    return [str(totals["samples"]), *rates, f"{totals['reward']:.2f}"]


def _show(console: Console, status: dict[str, Any]) -> None:
    from stitch_agents.training.stages import words_for

    rows = [("Recipe", short(f"{status['folder']}/recipe.toml"))]
    if data := status["data"]:
        sizes = "{problems} problems, {prompts} prompts, {with_reply} with a known reply"
        rows += [(name.capitalize(), sizes.format(**data[name])) for name in ("train", "held-out")]
        rows.append(("Dropped", ", ".join(f"{n} {why}" for why, n in data["dropped"].items())))
    for name, stage in status["stages"].items():
        last = "".join(f", {words_for(metrics)}" for metrics in stage["metrics"][-1:])
        rows.append((name.upper(), "step {step} of {steps}".format(**stage) + last))
    rows.append(("Curves", short(status["curves"] or "")))
    for label, text in (row for row in rows if row[1]):
        console.print(plain(f"{label:<10}", "bold") + plain(text), soft_wrap=True)
    table = Table("Held out", box=None, pad_edge=False)
    for head in ("Samples", "Built", "Passed", "Cheated", "Undecided", "Reward"):
        table.add_column(head, justify="right", no_wrap=True)
    for told in status["evaluations"]:
        table.add_row(*map(plain, [told["name"], *_rates(told)]))
        for skill, totals in told["skills"].items() if len(told["skills"]) > 1 else ():
            table.add_row(*map(plain, [f"  {skill}", *_rates(totals)]), style="dim")
    if table.rows:
        console.print(table)
    for skill, gain in status["gains"].items():
        console.print(plain(_GAIN.format(skill=skill, **gain)), soft_wrap=True)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{error.filename or 'A file of the training'} cannot be used: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message) from error


@contextmanager
def _opened(folder: Path, as_json: bool, **choices: str | None) -> Iterator["Pipeline"]:
    """Afterwards it shows where the training stands."""
    from stitch_agents.training.pipeline import Pipeline

    with _writing(), showing_progress() as progress, Pipeline(folder, progress, **choices) as ours:
        yield ours
    result = Result(Status.CORRECT, tuple(ours.findings), "cuda" if ours.gpu else "host", ours.gpu)
    if as_json:
        print(json.dumps(result.to_json() | {"correct": None} | ours.status()))
        return
    console = Console()
    for finding in result.findings:
        show_finding(console, finding)
    _show(console, ours.status())


def _begin(folder: Path, recipe: str) -> None:
    from stitch_agents.training.folder import Folder
    from stitch_agents.training.recipe import find_recipe

    with _writing():
        Folder(folder.resolve()).begin(find_recipe(recipe))


def _make_data(pipeline: "Pipeline", paths: list[str] | None, logs: list[str] | None) -> None:
    from stitch_agents.bench.suite import problems_in
    from stitch_agents.llm.log import all_runs, find_run

    runs = [
        run for name in logs or () for run in (all_runs() if name == "all" else [find_run(name)])
    ]
    pipeline.make_data(problems_in(paths or ()), runs)


def _train(pipeline: "Pipeline", stage: "Stage") -> None:
    training = pipeline.training(stage)
    with interruptible(training.stop):
        training.run()


@train.command()
def init(folder: FolderArgument, recipe: RecipeOption, as_json: JsonOption = False) -> None:
    """Begin a training, with a copy of a recipe that is yours to edit."""
    _begin(folder, recipe)
    status(folder, as_json)


@train.command()
def data(
    folder: FolderArgument,
    paths: ProblemsArgument = None,
    logs: LogsOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make the data set, from problems, run logs and synthesis, and split it."""
    with _opened(folder, as_json, ray=ray) as pipeline:
        _make_data(pipeline, paths, logs)


@train.command()
def sft(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Run the supervised warm start, or go on with it."""
    with _opened(folder, as_json) as pipeline:
        _train(pipeline, "sft")


@train.command()
def grpo(
    folder: FolderArgument,
    judge_model: JudgeOption = None,
    base_url: BaseUrlOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run GRPO on the Verifier's rewards, or go on with it."""
    with _opened(folder, as_json, ray=ray, judge=judge_model, base_url=base_url) as pipeline:
        _train(pipeline, "grpo")


@train.command("eval")
def evaluate(
    folder: FolderArgument,
    stage: Annotated[
        Weights | None, typer.Option(help="This training's weights. By default, the latest.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME", help="Any model or adapter, to load here.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A served model.")] = None,
    judge_model: JudgeOption = None,
    base_url: BaseUrlOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure build, pass and cheating rates on the held-out split."""
    if sum(map(bool, (stage, weights, model))) > 1:
        message = "Name only one of --stage, --weights and --model."
        raise JobError.of(Status.BAD_INPUT, "usage", message)
    if base_url and not (model or judge_model):
        raise JobError.of(Status.BAD_INPUT, "usage", "--base-url needs --model or --judge-model.")
    with _opened(folder, as_json, ray=ray, judge=judge_model, base_url=base_url) as pipeline:
        if model:
            pipeline.evaluate_served(model)
        elif weights:
            pipeline.evaluate_weights(weights)
        else:
            pipeline.evaluate_stage(stage and stage.value)


@train.command()
def run(
    folder: FolderArgument,
    paths: ProblemsArgument = None,
    recipe: Annotated[
        str | None,
        typer.Option("--recipe", metavar="RECIPE", help="For a new folder, as for init."),
    ] = None,
    logs: LogsOption = None,
    judge_model: JudgeOption = None,
    base_url: BaseUrlOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Do all that is left: data, warm start and GRPO, with an evaluation before and after each."""
    from stitch_agents.training.folder import STAGES
    from stitch_agents.training.launch import check_installed

    check_installed()
    if recipe:
        _begin(folder, recipe)
    with _opened(folder, as_json, ray=ray, judge=judge_model, base_url=base_url) as pipeline:
        pipeline.check_fit()
        if not pipeline.folder.has_weights and (paths or logs or not pipeline.folder.data()):
            _make_data(pipeline, paths, logs)
        pipeline.evaluate_stage("base", again=False)
        for stage in (s for s in STAGES if getattr(pipeline.folder.recipe, s).steps):
            _train(pipeline, stage)
            pipeline.evaluate_stage(stage, again=False)


@train.command()
def merge(
    folder: FolderArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for the model.")],
    as_json: JsonOption = False,
) -> None:
    """Merge the latest adapter into its base model, for any server to load."""
    with _opened(folder, as_json) as pipeline:
        pipeline.merge(out)


@train.command()
def status(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Show the data, the progress and the evaluations so far."""
    with _opened(folder, as_json):
        pass


def register(app: typer.Typer) -> None:
    app.add_typer(train, name="train")
