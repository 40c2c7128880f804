"""Profiles a module, and its generated module or a candidate, from a job's worker."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import JobError, Profiling, Status, Target
from stitch_agents.models.context import Context
from stitch_agents.profiling.launcher import ModuleLauncher, folders_of
from stitch_agents.profiling.session import Session
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.generated import GeneratedModule
from stitch_profiles.records import Profile, ProfileError


def profile_module(
    context: Context, candidate: Target | None, options: Profiling, notes: Sequence[str] = ()
) -> Profile:
    """Needs a GPU, and takes its lock. A generated module is attributed step by step."""
    runs, noted = ["original"] * (options.original or not candidate), list(notes)
    if candidate:
        generated = GeneratedModule.at(candidate.path)
        runs.append("stitched" if generated else "candidate")
        if generated:  # both are run the way that the generated module was stitched to be served
            job = replace(context.job, serving=generated.serving(context.job.serving))
            context = replace(context, job=job)
        if generated and not context.job.sandbox:
            generated.build(context)
    context.report("Waiting for the GPU")
    with (
        tempfile.TemporaryDirectory(prefix="stitch-") as scratch,
        gpu_lock.using(context.device, alone=True),
    ):
        launcher = ModuleLauncher(context, candidate, runs)
        folders = folders_of(context.job, candidate)
        session = Session(launcher, folders, Path(scratch), options, context.report, noted)
        context.report("Timing it without a profiler")
        session.run([], "clock")
        session.unprofiled = launcher.times
        noted += launcher.left_out
        try:
            return session.profile()
        except ProfileError as error:
            file = context.job.target.file
            raise JobError.of(Status.UNDECIDED, "no-profile", str(error), file) from error
