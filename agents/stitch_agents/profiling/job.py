"""The "profile" job: reads a capture, or measures on the GPU, or else estimates."""

from collections.abc import Mapping

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stitch_agents.coder.compiler import wrapper_path
from stitch_agents.jobs import JobError, Profiling, Result, Status, Target
from stitch_agents.models.context import Context
from stitch_agents.models.submodules import load_model
from stitch_agents.models.under_test import ModelUnderTest, blaming_input
from stitch_agents.profiling.captures import read_capture
from stitch_agents.profiling.findings import findings_of
from stitch_agents.profiling.launcher import folders_of
from stitch_agents.profiling.modules import profile_module
from stitch_agents.profiling.recorder import Example
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.staleness import out_of_date
from stitch_profiles.estimate import estimate
from stitch_profiles.marks import Site
from stitch_profiles.records import Profile, ProfileError, Work
from stitch_profiles.sources import Workspace


def _count(context: Context, model: ModelUnderTest) -> Mapping[Site, Work]:
    """From shapes alone, unless the module needs its tensors' values."""
    folders = list(map(str, folders_of(context.job)))
    example = Example(model, None, context.seed, context.device)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            return example.count(folders)
    except Exception:
        del example  # it may hold fake tensors now
    example = Example(model, None, context.seed, context.device)
    with blaming_input("Calling the module", model.target.file):
        example.call()  # so that a failure is the module's own, and on its line
    return example.count(folders)


def _estimate(context: Context, options: Profiling) -> Profile:
    if options.save or options.tool:
        message = "There is no GPU here, so nothing can be recorded."
        raise JobError.of(Status.UNDECIDED, "needs-gpu", message, context.job.target.file)
    model = load_model(context)
    context.report("Counting operations", user_code=True)
    with torch.no_grad():
        counted = _count(context, model)
    notes = ["The candidate is left out: only a GPU can profile it."] * bool(context.job.candidate)
    return estimate(counted, Workspace(folders_of(context.job)), notes)


def _measure(context: Context, options: Profiling) -> Profile:
    if context.job.candidate:
        return profile_module(context, context.job.candidate, options)
    model = load_model(context)
    wrapper = wrapper_path(context.job, model)
    try:
        generated = GeneratedModule.at(wrapper)
        has_changed = generated and generated.record.changed_sources(wrapper.parent)
        if generated and has_changed and (stale := out_of_date(context, model, generated)):
            raise JobError(Status.BAD_INPUT, stale)
        if generated:
            generated.build(context)
    except JobError as error:
        return profile_module(
            context, None, options, [f"The generated module is left out. {error}"]
        )
    return profile_module(context, Target(str(wrapper), model.name) if generated else None, options)


def profile(context: Context, options: Profiling) -> Result:
    if options.capture:
        context.report("Reading the capture")
        try:
            found = read_capture(folders_of(context.job, context.job.candidate), options)
        except ProfileError as error:
            file = context.job.target.file
            raise JobError.of(Status.BAD_INPUT, "bad-capture", str(error), file) from error
    else:
        found = _measure(context, options) if context.on_gpu else _estimate(context, options)
    return Result(Status.CORRECT, profile=found).noting(*findings_of(found))
