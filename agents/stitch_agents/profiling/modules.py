"""Profiles a module, and its generated module or a candidate, from a job's worker."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import JobError, Profiling, Status, Target
from stitch_agents.jobs.sandbox import find_sandbox
from stitch_agents.models.context import Context
from stitch_agents.profiling.launcher import ModuleLauncher, folders_of
from stitch_agents.profiling.session import Session
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.generated import GeneratedModule
from stitch_profiles.records import Profile, ProfileError


@contextmanager
def profiling(
    context: Context,
    candidate: Target | None,
    options: Profiling,
    notes: Sequence[str] = (),
) -> Iterator[Callable[[], Profile]]:
    """Gives what takes the profile. That needs a GPU, and takes its lock.

    A generated module is attributed step by step. If it is profiled alone, its build and the
    profilers' processes start now, side by side, and run none of it yet.
    """
    runs, noted = ["original"] * (options.original or not candidate), list(notes)
    generated = GeneratedModule.at(candidate.path) if candidate else None
    if candidate:
        runs.append("stitched" if generated else "candidate")
    if generated:  # both are run the way that the generated module was stitched to be served
        job = replace(context.job, serving=generated.serving(context.job.serving))
        context = replace(context, job=replace(job, request=options))
    with (
        tempfile.TemporaryDirectory(prefix="stitch-") as scratch,
        closing(launcher := ModuleLauncher(context, candidate, runs)),
    ):
        folders = folders_of(context.job, candidate)
        session = Session(launcher, folders, Path(scratch), options, context.report, noted)
        session.may_connect = not (context.job.sandbox and find_sandbox().name == "Landlock")
        if generated and runs == ["stitched"]:
            generated.start_building(context)
            for launch in session.foreseen():
                launcher.start_ahead(*launch)

        def take() -> Profile:
            if generated:
                generated.build(context)
            context.report("Waiting for the GPU")
            with gpu_lock.using(context.device, alone=True):
                context.report("Timing it without a profiler")
                session.run([], "clock")
                session.unprofiled = launcher.times
                noted.extend(launcher.left_out)
                try:
                    return session.profile()
                except ProfileError as error:
                    file = context.job.target.file
                    raise JobError.of(Status.UNDECIDED, "no-profile", str(error), file) from error

        yield take


def profile_module(
    context: Context, candidate: Target | None, options: Profiling, notes: Sequence[str] = ()
) -> Profile:
    with profiling(context, candidate, options, notes) as take:
        return take()
