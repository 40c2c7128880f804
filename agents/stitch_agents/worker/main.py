"""The process that does one job."""

import secrets
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from stitch_agents.declared.job import honouring_declaration
from stitch_agents.jobs import (
    Bench,
    Build,
    Bundle,
    Describe,
    Job,
    Profiling,
    Result,
    Run,
    Verify,
    parse,
)
from stitch_agents.jobs.driver import require_shared
from stitch_agents.jobs.workers.channel import Channel
from stitch_agents.jobs.workers.crash_stack import printing_stack_at_death
from stitch_agents.jobs.workers.forking import Template
from stitch_agents.models.context import Context
from stitch_agents.models.errors import as_job_error
from stitch_agents.worker.build import build
from stitch_agents.worker.describing import describe
from stitch_agents.worker.stitching import run, verify
from stitch_runtime.support import finish_writes


def _answer(context: Context) -> Result:
    """The rarer jobs are imported when asked for, so that no other job waits for them."""
    if context.on_gpu and isinstance(context.job.request, Run | Verify | Bench):
        require_shared(context.device.index)
    match request := context.job.request:
        case Run():
            return run(context, request)
        case Verify():
            return verify(context, request)
        case Build():
            return build(context)
        case Describe():
            return describe(context, request)
        case Bundle():
            from stitch_agents.worker.bundling import bundle

            return bundle(context, request)
        case Profiling():
            from stitch_agents.profiling.job import profile

            return profile(context, request)
        case Bench():
            from stitch_agents.bench.job import measure

            return measure(context, request)


def main(channel: Channel) -> None:
    # Forked first, so that candidates start from a process that has never seen the reference run.
    with closing(Template.fork(closing=channel.socket)) as template:
        job = parse(Job, channel.receive())
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        seed = secrets.randbelow(10**9) if job.seed is None else job.seed
        context = Context(job, device, seed, template, channel.send)
        try:
            finish_writes(Path(job.out or (job.candidate or job.target).path.parent))
            with printing_stack_at_death():
                result = honouring_declaration(context, _answer)
        except BaseException as error:
            failure = as_job_error(error, job)
            result = Result(failure.status, failure.findings)
        gpu = torch.cuda.get_device_name(device) if context.on_gpu else None
        precision = result.precision or job.precision or "match"
        result = replace(result, gpu=gpu, precision=precision, **context.known)
        channel.send({"result": result.to_json()})
