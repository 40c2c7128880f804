"""Profiles a module, and its generated module or a candidate, from a job's worker."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import JobError, Profiling, Status, Target
from stitch_agents.jobs.sandbox import find_sandbox
from stitch_agents.models.context import Context
from stitch_agents.profiling.launcher import ModuleLauncher, folders_of
from stitch_agents.profiling.session import Session, sites_of
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.generated import GeneratedModule
from stitch_profiles.marks import Site
from stitch_profiles.records import Profile, ProfileError


def as_profiled(context: Context, generated: GeneratedModule) -> Context:
    """It and its original are run the way that it was stitched to be served."""
    serving = generated.serving(context.job.serving)
    return replace(context, job=replace(context.job, serving=serving, request=Profiling()))


class Profilers:
    """They take one profile. A generated module is attributed step by step.

    If it is profiled alone, their processes start now, side by side. They load no candidate until
    they take the profile, which may then be of another version of that module.
    """

    def __init__(self, context: Context, candidate: Target | None, options: Profiling) -> None:
        runs = ["original"] * (options.original or not candidate)
        generated = GeneratedModule.at(candidate.path) if candidate else None
        if candidate:
            runs.append("stitched" if generated else "candidate")
        context = as_profiled(context, generated) if generated else context
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stitch-")))
            self.launcher = stack.enter_context(closing(ModuleLauncher(context, candidate, runs)))
            folders = folders_of(context.job, candidate)
            session = Session(self.launcher, folders, scratch, options, context.report, [])
            session.may_connect = not (context.job.sandbox and find_sandbox().name == "Landlock")
            for launch in session.foreseen() if runs == ["stitched"] else ():
                self.launcher.start_ahead(*launch)
            self._session, self._held = session, stack.pop_all()

    def _clock(self, session: Session) -> None:
        """It also settles the step for ncu, if it can, so that ncu need not wait for nsys."""
        launcher, options = self.launcher, session.options
        steps = options.steps if options.kernels == 1 else ()
        session.run([], "clock", compared=steps if len(steps) > 1 else ())
        session.unprofiled = launcher.times
        session.notes += launcher.left_out
        if step := steps[0] if len(steps) == 1 else launcher.longest_step:
            session.options = replace(options, steps=(step,))
            launcher.next_sites = sites_of([("stitched", Site(step=step))])

    def take(
        self,
        context: Context,
        candidate: Target | None,
        options: Profiling,
        notes: Sequence[str] = (),
    ) -> Profile:
        """It needs a GPU, and takes its lock."""
        folders, report = folders_of(context.job, candidate), context.report
        session = replace(
            self._session, folders=folders, options=options, report=report, notes=[*notes]
        )
        self.launcher.aim_at(candidate)
        if generated := GeneratedModule.at(candidate.path) if candidate else None:
            generated.build(as_profiled(context, generated))
        report("Waiting for the GPU")
        self.launcher.finish_preparing()
        with gpu_lock.using(context.device, alone=True), closing(self.launcher):
            report("Timing it without a profiler")
            self._clock(session)
            try:
                return session.profile()
            except ProfileError as error:
                file = context.job.target.file
                raise JobError.of(Status.UNDECIDED, "no-profile", str(error), file) from error

    def close(self) -> None:
        self._held.close()


def profile_module(
    context: Context, candidate: Target | None, options: Profiling, notes: Sequence[str] = ()
) -> Profile:
    with closing(Profilers(context, candidate, options)) as profilers:
        return profilers.take(context, candidate, options, notes)
