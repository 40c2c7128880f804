"""The jobs of `stitch run` and `stitch verify`."""

import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from stitch_agents.coder.compiler import CompilerCoder, wrapper_path
from stitch_agents.coder.publishing import Publisher
from stitch_agents.jobs import JobError, Result, Run, Status, Target, Verify
from stitch_agents.loop import iterate
from stitch_agents.models.capturing import capture_model
from stitch_agents.models.context import Context
from stitch_agents.models.submodules import Part, load_model
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.planner.rules import RulePlanner
from stitch_agents.profiling.modules import as_profiled
from stitch_agents.profiling.standby import ProfilerStandby
from stitch_agents.profiling.survey import Survey
from stitch_agents.verifier.coverage import fallback_findings
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.rules import RuleVerifier
from stitch_agents.verifier.staleness import out_of_date
from stitch_agents.verifier.standby import Standby
from stitch_agents.verifier.symbols import screening
from stitch_agents.verifier.verify import verify_with_parent
from stitch_agents.verifier.warmup import start_warming
from stitch_compiler.frontends.export import Captured

_ABOUT_THE_CUDA = ("build-error", "wrong-result", "step-diverges")
"""Failures that say nothing of the Python: a module that is out of date never runs its program."""


def run(context: Context, request: Run) -> Result:
    start_warming(context)
    model = load_model(context)
    publisher = Publisher(context, request, model)
    Standby.of(context).start(context, constructs=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stitch-")))
        survey = stack.enter_context(Survey(context)) if context.on_gpu and request.survey else None
        captured = capture_model(context, model)
        planner = RulePlanner(context, model, captured, survey)
        coder = CompilerCoder(context, model, scratch)
        verifier = RuleVerifier(context, model, captured)
        verdict = iterate(planner, coder, verifier)
        assert verdict is not None and coder.latest is not None

        def with_plan(verdict: Result) -> Result:
            return replace(verdict, plan=planner.summary()).noting(*planner.findings())

        return publisher.publish(
            coder.latest, with_plan(verdict), lambda draft: with_plan(verifier.review(draft))
        )


def _as_stitched(context: Context, generated: GeneratedModule) -> Context:
    """A generated module is checked in the mode, and for the sizes, that it was stitched for."""
    serving = generated.serving(context.job.serving)
    axes = [f"{name}:{axis}" for name, axis in generated.record.open_axes()]
    settings = replace(context.job.settings, dynamic=axes)
    return replace(context, job=replace(context.job, serving=serving, settings=settings))


def _capture(context: Context, model: ModelUnderTest) -> Captured | None:
    """With None, the reference runs as it is, cast to float64."""
    try:
        return capture_model(context, model)
    except JobError as failure:
        if failure.findings[0].code != "cannot-capture":
            raise
    return None


def _beside_profilers(
    context: Context, request: Verify, candidate: Target, generated: GeneratedModule
) -> Result:
    """If the profilers fail, a job of their own can say why."""
    standby = ProfilerStandby.of(context)
    with ExitStack() as ending:
        ending.callback(standby.close)
        standby.start(context, generated)
        if request.profiled:
            generated.start_building(as_profiled(context, generated))
        try:
            result = _verify(context, request)
        except JobError as failure:
            result = Result(failure.status, failure.findings)
        if result.correct and request.profiled:
            changed = request.rival.changed if request.rival else ()
            with suppress(JobError):
                result = replace(result, profile=standby.take(context, candidate, changed))
        if result.correct is not None:  # or else the worker may be ended without notice
            standby.prepare_next(context, generated)
            ending.pop_all()
    return result


def verify(context: Context, request: Verify) -> Result:
    candidate = context.job.candidate
    needs_profilers = context.on_gpu and (request.profiled or request.profiles_next)
    if needs_profilers and candidate and (generated := GeneratedModule.at(candidate.path)):
        return _beside_profilers(context, request, candidate, generated)
    return _verify(context, request)


def _verify(context: Context, request: Verify) -> Result:
    if not context.kept.jobs:
        start_warming(context)
    model = context.kept.once("model", None, partial(load_model, context))
    candidate = context.job.candidate
    if candidate is None:
        wrapper = wrapper_path(context.job, model)
        if not wrapper.is_file():
            message = f"There is no {wrapper.name} to verify. `stitch run` writes it."
            raise JobError.of(Status.BAD_INPUT, "no-pair", message, model.target.file, model.line)
        candidate = Target(str(wrapper), model.name)
    if generated := GeneratedModule.at(candidate.path):
        context = _as_stitched(context, generated)
    serving, axes = context.job.serving, context.job.settings.dynamic
    model.mode = replace(model.mode, training=serving.training, autocast=serving.autocast)
    if isinstance(model, Part):
        model.parent.mode = model.mode
    Standby.of(context).start(context, constructs=generated is not None)
    if generated and not context.kept.jobs:  # a worker that was kept has no work to do meanwhile
        generated.start_building(context)
    captured = context.kept.once("capture", (serving, axes), partial(_capture, context, model))
    with ExitStack() as stack:
        if generated and request.trusted_cuda is not None:
            stack.enter_context(screening(context, generated, request.trusted_cuda))
        verdict = verify_with_parent(context, model, captured, candidate)
    if generated is None:
        return verdict
    may_be_stale = verdict.correct is False and verdict.findings[0].code not in _ABOUT_THE_CUDA
    if may_be_stale and (stale := out_of_date(context, model, generated)):
        return Result(Status.WRONG, (stale,), precision=verdict.precision)
    return verdict.noting(*fallback_findings(generated))
