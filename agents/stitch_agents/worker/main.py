"""The process that does one job."""

import importlib
from contextlib import closing
from pathlib import Path

from stitch_agents.coder.compiler import take_back
from stitch_agents.declared.job import honouring_declaration
from stitch_agents.jobs import Command, Job, JobError, Status
from stitch_agents.jobs.workers.channel import Channel
from stitch_agents.jobs.workers.crash_stack import printing_stack_at_death
from stitch_agents.jobs.workers.forking import Template
from stitch_agents.models.under_test import is_out_of_memory, locate, summarise
from stitch_agents.state import State
from stitch_runtime.support import finish_writes

_ENTRY_POINTS: dict[Command, tuple[str, str]] = {
    "run": ("stitch_agents.loop", "run"),
    "verify": ("stitch_agents.loop", "verify"),
    "build": ("stitch_agents.worker.build", "main"),
    "profile": ("stitch_agents.profiling.job", "main"),
    "bench": ("stitch_agents.bench.job", "main"),
    "optimize": ("stitch_agents.optimize.job", "main"),
}
"""Imported when asked for, so that no command needs the packages of another."""


def _as_job_error(error: BaseException, job: Job) -> JobError:
    if isinstance(error, JobError):
        return error
    summary = str(error).strip().partition("\n")[0]
    if is_out_of_memory(error):
        message = f"There is not enough memory to check this module: {summary}"
        return JobError.of(Status.UNDECIDED, "out-of-memory", message, job.target.file)
    if not isinstance(error, Exception):  # an exit or an interrupt: only the user's code raises one
        message = f"The module's code tried to end the program: {summarise(error)}"
        where = locate(error) or (job.target.file, 1)
        return JobError.of(Status.BAD_INPUT, "bad-module", message, *where)
    return JobError.unforeseen(error, job.target.file)


def main(channel: Channel) -> None:
    # Forked first, so that candidates start from a process that has never seen the reference run.
    with closing(Template.fork(closing=channel.socket)) as template:
        job = Job.from_json(channel.receive())
        state = State(job, template, channel.send)
        try:
            module, function = _ENTRY_POINTS[job.command]
            finish_writes(Path(job.out or (job.candidate or job.target).path.parent))
            with printing_stack_at_death(), honouring_declaration(state):
                getattr(importlib.import_module(module), function)(state)
            result = state.result(Status.CORRECT)
        except BaseException as error:
            failure = _as_job_error(error, job)
            if failure.status == Status.BAD_INPUT and state.replaced and not state.evidence.trials:
                take_back(state)  # some bad inputs show only once the original runs
            result = state.result(failure.status, failure.findings)
        channel.send({"result": result.to_json()})
