"""The "profile" job: reads a capture, or measures on the GPU, or else estimates."""

from collections.abc import Mapping

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stitch_agents.coder import compiler
from stitch_agents.jobs import JobError, Status, Target
from stitch_agents.models.submodules import model_for
from stitch_agents.models.under_test import ModelUnderTest, blaming_input
from stitch_agents.profiling.findings import findings_of
from stitch_agents.profiling.launcher import folders_of
from stitch_agents.profiling.modules import profile_module
from stitch_agents.profiling.options import ProfileOptions
from stitch_agents.profiling.recorder import Example
from stitch_agents.profiling.session import read_capture
from stitch_agents.state import State
from stitch_agents.verifier.generated import GeneratedModule
from stitch_profiles.estimate import estimate
from stitch_profiles.marks import Site
from stitch_profiles.records import Profile, ProfileError, Work
from stitch_profiles.sources import Workspace


def _load(state: State) -> ModelUnderTest:
    state.report(f"Importing {state.job.target.path.name}", user_code=True)
    return model_for(state.job)


def _count(state: State, model: ModelUnderTest) -> Mapping[Site, Work]:
    """From shapes alone, unless the module needs its tensors' values."""
    folders = list(map(str, folders_of(state.job)))
    example = Example(model, None, state.seed, state.device)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            return example.count(folders)
    except Exception:
        del example  # it may hold fake tensors now
    example = Example(model, None, state.seed, state.device)
    with blaming_input("Calling the module", model.target.file):
        example.call()  # so that a failure is the module's own, and on its line
    return example.count(folders)


def _estimate(state: State, options: ProfileOptions) -> Profile:
    if options.save or options.tool:
        message = "There is no GPU here, so nothing can be recorded."
        raise JobError.of(Status.UNDECIDED, "needs-gpu", message, state.job.target.file)
    model = _load(state)
    state.report("Counting operations", user_code=True)
    with torch.no_grad():
        counted = _count(state, model)
    notes = ["The candidate is left out: only a GPU can profile it."] * bool(state.job.candidate)
    return estimate(counted, Workspace(folders_of(state.job)), notes)


def _measure(state: State, options: ProfileOptions) -> Profile:
    if state.job.candidate:
        return profile_module(state, state.job.candidate, options)
    model = _load(state)
    wrapper = compiler.wrapper_path(state, model)
    try:
        pair = GeneratedModule.at(wrapper)
        if pair and (changed := pair.record.changed_sources(wrapper.parent)):
            message = f"{changed[0]} has changed since it was stitched. Run `stitch run` again."
            raise JobError.of(Status.BAD_INPUT, "bad-pair", message)
        if pair:
            pair.build(state)
    except JobError as error:
        return profile_module(state, None, options, [f"The stitched pair is left out. {error}"])
    return profile_module(state, Target(str(wrapper), model.name) if pair else None, options)


def main(state: State) -> None:
    options = ProfileOptions.from_json(state.job.options)
    if options.capture:
        state.report("Reading the capture")
        try:
            profile = read_capture(folders_of(state.job, state.job.candidate), options)
        except ProfileError as error:
            file = state.job.target.file
            raise JobError.of(Status.BAD_INPUT, "bad-capture", str(error), file) from error
    else:
        profile = _measure(state, options) if state.on_gpu else _estimate(state, options)
    state.profile = profile.to_json()
    state.findings += findings_of(profile)
