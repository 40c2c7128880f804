"""The process that does a job, and then any further ones that it is kept for."""

import secrets
import select
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from stitch_agents.declared.job import honouring_declaration
from stitch_agents.jobs import (
    Bench,
    Build,
    Bundle,
    Describe,
    Job,
    JobError,
    Profiling,
    Result,
    Run,
    Status,
    Verify,
    parse,
)
from stitch_agents.jobs.driver import require_shared
from stitch_agents.jobs.workers.channel import Channel
from stitch_agents.jobs.workers.crash_stack import printing_stack_at_death
from stitch_agents.jobs.workers.forking import Template
from stitch_agents.models.context import Context
from stitch_agents.models.errors import as_job_error
from stitch_agents.models.kept import Kept
from stitch_agents.models.reads import Reads
from stitch_agents.verifier.standby import Standby
from stitch_agents.worker.build import build
from stitch_agents.worker.describing import describe
from stitch_agents.worker.stitching import run, verify
from stitch_runtime.support import finish_writes

KEPT_MEMORY = 1 / 3
"""The most of the GPU's memory that an idle worker may hold. A profile needs room beside it."""
_ABOUT_THE_CANDIDATE = ("cancelled", "timeout", "loose-bound", "needs-gpu")
"""Reasons for no verdict that leave the worker sound."""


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


def _result(context: Context) -> Result:
    job = context.job
    try:
        finish_writes(Path(job.out or (job.candidate or job.target).path.parent))
        with printing_stack_at_death():
            result = honouring_declaration(context, _answer)
    except BaseException as error:
        failure = as_job_error(error, job)
        result = Result(failure.status, failure.findings)
    gpu = torch.cuda.get_device_name(context.device) if context.on_gpu else None
    precision = result.precision or job.precision or "match"
    return replace(result, gpu=gpu, precision=precision, **context.known)


def _heed(channel: Channel, job: Job) -> None:
    if job.keep_seconds and select.select([channel.socket], [], [], 0)[0]:
        channel.receive()
        raise JobError.of(Status.UNDECIDED, "cancelled", "Cancelled.", job.target.file)


def _can_stay(context: Context, result: Result) -> bool:
    is_sound = result.correct is not None or result.findings[0].code in _ABOUT_THE_CANDIDATE
    if not (context.job.keep_seconds and is_sound):
        return False
    if not context.on_gpu:
        return True
    with suppress(RuntimeError):  # after a failed assertion on the GPU
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(context.device).total_memory
        return bool(torch.cuda.memory_reserved() <= KEPT_MEMORY * total)
    return False


def _next_job(channel: Channel, seconds: float) -> Job | None:
    """An empty message starts the wait again."""
    while select.select([channel.socket], [], [], seconds)[0]:
        if message := channel.receive():
            return parse(Job, message)
    return None


def main(channel: Channel) -> None:
    # Forked first, so that candidates start from a process that has never seen the reference run.
    with closing(Template.fork(closing=channel.socket)) as template:
        first = parse(Job, channel.receive())
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        kept, own_seed = Kept(Reads() if first.keep_seconds else None), secrets.randbelow(10**9)
        job: Job | None = first
        with kept.stack:
            while job and not kept.is_stale():
                seed, heed = (
                    own_seed if job.seed is None else job.seed,
                    partial(_heed, channel, job),
                )
                context = Context(job, device, seed, template, channel.send, kept, heed)
                result = _result(context)
                standby, stays = Standby.of(context), _can_stay(context, result)
                if stays:
                    standby.start_again()
                else:
                    standby.close()
                channel.send({"result": result.to_json(), "is_kept": stays})
                kept.jobs += 1
                job = _next_job(channel, job.keep_seconds) if stays else None
