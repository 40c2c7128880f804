"""`stitch optimize`."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from stitch_agents.jobs import JobError, Serving, Status, Verify
from stitch_agents.jobs.runners import open_runner
from stitch_agents.llm.choice import choose_models
from stitch_server import run_table, terminal
from stitch_server.commands.common import (
    InputsOption,
    JsonOption,
    OutOption,
    PrecisionOption,
    SeedOption,
    TargetArgument,
    make_job,
)


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", min=least, help=help)


RayOption = Annotated[str | None, _text("ADDRESS", "Run the jobs on your Ray cluster.")]
BaseUrlOption = Annotated[str | None, _text("URL", "The model's server, if not OPENAI_BASE_URL.")]


@contextmanager
def interruptible(cancel: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C ends the run in good order, and a second ends the process."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        cancel()

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def optimize(
    target: TargetArgument,
    candidate: Annotated[
        str | None,
        typer.Argument(
            help="FILE or FILE:Class that runs your own CUDA. By default, the generated module."
        ),
    ] = None,
    only: Annotated[
        list[str] | None, _text("NAME", "Only this step or kernel. Repeatable.")
    ] = None,
    submodule: Annotated[
        str | None, _text("PATTERN", "The generated module of these parts.")
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Have the Coder write every step itself.")
    ] = False,
    iterations: Annotated[int | None, _count("The budget in iterations. By default 15.")] = None,
    seconds: Annotated[int | None, _count("The budget in time.")] = None,
    tokens: Annotated[int | None, _count("The budget in tokens, of prompts and replies.")] = None,
    candidates: Annotated[int, _count("Candidates in each iteration.")] = 1,
    repairs: Annotated[int, _count("Repairs before a candidate is dropped.", 0)] = 2,
    model: Annotated[str | None, _text("NAME", "The model, if not STITCH_MODEL.")] = None,
    planner_model: Annotated[str | None, _text("NAME", "Another model for the Planner.")] = None,
    coder_model: Annotated[str | None, _text("NAME", "Another model for the Coder.")] = None,
    verifier_model: Annotated[str | None, _text("NAME", "Another for the Verifier.")] = None,
    base_url: BaseUrlOption = None,
    reply_tokens: Annotated[int | None, _count("The most tokens for one reply.")] = None,
    no_memory: Annotated[
        bool, typer.Option("--no-memory", help="Neither use nor add to what earlier runs measured.")
    ] = False,
    log: Annotated[Path | None, _text("DIR", "Keep the run's log and candidates here.")] = None,
    resume: Annotated[str | None, _text("RUN", "Go on with a run: its folder, or last.")] = None,
    replay: Annotated[
        str | None, _text("RUN", "Check a run's replies again, with no model.")
    ] = None,
    ray: RayOption = None,
    out: OutOption = None,
    precision: PrecisionOption = None,
    inputs: InputsOption = None,
    seed: SeedOption = None,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Run compute-sanitizer before a candidate is kept.")
    ] = False,
    as_json: JsonOption = False,
) -> int:
    """Have a language model improve the CUDA, keeping only what is correct and faster."""
    from stitch_agents.llm.log import find_run
    from stitch_agents.llm.records import Options
    from stitch_agents.optimize.driver import Optimization

    if resume and (log or replay):
        message = "--resume goes on in the run's own folder, so it takes no --log or --replay."
        raise JobError.of(Status.BAD_INPUT, "usage", message)
    job = make_job(Verify(sanitize), target, inputs, out, precision, candidate)
    job = replace(job, seed=seed, serving=Serving(submodule=submodule))
    folder = find_run(resume) if resume else log
    options = Options(
        iterations,
        seconds,
        tokens,
        candidates,
        repairs,
        tuple(only or ()),
        from_scratch,
        memory=not no_memory,
        log=str(folder) if folder else None,
        resume=bool(resume),
        replay=replay and str(find_run(replay)),
    )
    models = None
    if not replay:
        models = choose_models(
            model,
            base_url,
            by_role={"planner": planner_model, "coder": coder_model, "verifier": verifier_model},
            reply_tokens=reply_tokens,
        )
    with open_runner(ray) as runner, terminal.showing_progress() as progress:
        run = Optimization(job, models, runner, options, progress)
        with interruptible(run.cancel):
            outcome = run.run()
    if as_json:
        print(json.dumps(outcome.to_json()))
    else:
        run_table.show_outcome(outcome)
    return outcome.result.status


def register(app: typer.Typer) -> None:
    app.command()(optimize)
