"""The language-model loop, with each faster program shown as it arrives."""

import asyncio
from typing import TYPE_CHECKING

from lsprotocol import types

from stitch_agents.jobs import JobError, Result, Status, Verify
from stitch_agents.llm.choice import Models, choose_models
from stitch_server.lsp.activities import Activity
from stitch_server.lsp.board import Report, snapshot
from stitch_server.lsp.jobs import make_job
from stitch_server.lsp.runner import Runner
from stitch_server.lsp.session import Session
from stitch_server.threads import in_thread

if TYPE_CHECKING:
    from stitch_agents.optimize.outcome import Outcome


def required_models() -> Models:
    if models := choose_models():
        return models
    message = (
        "No language model is chosen. Set stitch.model and stitch.baseUrl in VS Code's user "
        "settings, or start the editor with STITCH_MODEL and OPENAI_BASE_URL set."
    )
    raise JobError.of(Status.BAD_INPUT, "no-model", message)


async def optimize(
    session: Session, runner: Runner, activity: Activity, models: Models, only: str | None
) -> "Outcome":
    """`only` is a step or a kernel. Raises `JobError` for a bad setting."""
    # Most sessions never get here, and these would slow every start.
    from stitch_agents.jobs.runners.local import LocalRunner
    from stitch_agents.llm.records import Options
    from stitch_agents.optimize.driver import Optimization

    await runner.prepare(activity, "optimizing")
    unit, loop = activity.unit, asyncio.get_running_loop()

    def improved(result: Result) -> None:
        activity.files = activity.files | snapshot(unit.outputs)
        loop.call_soon_threadsafe(runner.post, Report(unit, result, activity.files))

    job, options = make_job(session, Verify(), unit), Options(only=(only,) if only else ())
    async with session.client.progress(f"Optimize {only or unit.name}", activity.cancel) as report:
        workers = await asyncio.to_thread(LocalRunner, runner.pool)
        run = Optimization(job, models, workers, options, report, improved)
        outcome = await in_thread(run.run, run.cancel)
    if outcome.result.correct:
        runner.post(Report(unit, outcome.result, activity.files))
    has_failed = outcome.stopped in ("endpoint", "error")
    causes = [finding.message for finding in outcome.result.findings[:1] if has_failed]
    kind = types.MessageType.Warning if has_failed else types.MessageType.Info
    session.client.say(" ".join([f"{unit.name}:", *causes, outcome.summary()]), kind)
    return outcome
