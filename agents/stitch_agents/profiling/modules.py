"""Profiles a module, and its pair or a candidate, from a job's worker."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from stitch_agents.jobs import JobError, Status, Target
from stitch_agents.profiling.launcher import ModuleLauncher, folders_of
from stitch_agents.profiling.options import ProfileOptions
from stitch_agents.profiling.session import Session
from stitch_agents.state import State
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.generated import GeneratedModule
from stitch_profiles.records import Profile, ProfileError


def profile_module(
    state: State, candidate: Target | None, options: ProfileOptions, notes: Sequence[str] = ()
) -> Profile:
    """Needs a GPU, and takes its lock. A stitched pair is attributed step by step."""
    runs, noted = ["original"] * (options.original or not candidate), list(notes)
    mode = {}
    if candidate:
        pair = GeneratedModule.at(candidate.path)
        runs.append("stitched" if pair else "candidate")
        if pair:  # both are run the way that the pair was stitched to be served
            served = pair.record.served
            mode = {
                "training": served.get("training"),
                "autocast": served.get("autocast", (0, None))[1],
            }
        if pair and not state.job.sandbox:
            pair.build(state)
    state.report("Waiting for the GPU")
    with (
        tempfile.TemporaryDirectory(prefix="stitch-") as scratch,
        gpu_lock.using(state.device, alone=True),
    ):
        launcher = ModuleLauncher(state, candidate, runs, mode=mode)
        folders = folders_of(state.job, candidate)
        session = Session(launcher, folders, Path(scratch), options, state.report, noted)
        state.report("Timing it without a profiler")
        session.run([], "clock")
        session.unprofiled = launcher.times
        noted += launcher.left_out
        try:
            return session.profile()
        except ProfileError as error:
            file = state.job.target.file
            raise JobError.of(Status.UNDECIDED, "no-profile", str(error), file) from error
