"""The jobs: which agent acts when. Each ends by returning, if all is well, or by a `JobError`."""

from dataclasses import replace

import torch

from stitch_agents.coder import compiler
from stitch_agents.coder.kernelbench import write_model_new
from stitch_agents.jobs import Finding, JobError, Status, Target
from stitch_agents.models.capturing import capture_model
from stitch_agents.models.submodules import Part, model_for
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.planner import rules
from stitch_agents.profiling.survey import Survey
from stitch_agents.state import Evidence, State
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.verify import verify_candidate, verify_swapped
from stitch_agents.verifier.warmup import start_warming
from stitch_compiler.frontends.export import Captured
from stitch_compiler.options import Options
from stitch_compiler.plan import Plan
from stitch_runtime import abi
from stitch_runtime.requirements import precision_flags

_IMPRECISE = {"wrong-result", "step-diverges"}


def _load(state: State) -> ModelUnderTest:
    start_warming(state.device)
    state.report(f"Importing {state.job.target.path.name}", user_code=True)
    return model_for(state.job)


def _options(state: State) -> Options:
    flags = precision_flags()
    is_old = state.on_gpu and torch.cuda.get_device_capability(state.device) < (8, 0)
    return Options(
        state.precision,
        tf32_convolutions=bool(flags & abi.TF32_CONV),
        tf32_products=bool(flags & abi.TF32_MATMUL),
        tensor_cores="never" if is_old else "where faster",
    )


def _write(state: State, model: ModelUnderTest, captured: Captured, options: Options) -> Plan:
    with model.serving(state.device):
        plan = rules.make_plan(state, model, captured, options)
    compiler.write_module(state, model, plan, wrapper := compiler.wrapper_path(state, model))
    if pair := GeneratedModule.at(wrapper):
        pair.start_building(state)
    return plan


def _check(
    state: State, model: ModelUnderTest, captured: Captured | None, candidate: Target
) -> None:
    verify_candidate(state, model, captured, candidate)
    if isinstance(model, Part) and GeneratedModule.at(candidate.path):
        verify_swapped(state, model.parent, candidate)


def _more_exact(state: State, plan: Plan, failure: Finding) -> tuple[Options, str] | None:
    """What to plan with after this failure, and what to tell the user."""
    options = plan.options
    if failure.code == "cannot-judge" and options.precision == "fast":
        message = "This is a `match` pair: the `fast` bound cannot tell right from wrong here."
        return replace(options, precision="match"), message
    if failure.code not in _IMPRECISE:
        return None
    # Autocast leaves some products in float32, and rounds elsewhere than fused kernels do.
    if options.rounds_to_bfloat16 and plan.uses_16_bits:
        message = "Planned as for `match`: in 16 bits the error was outside the bound."
        return replace(options, bfloat16=False), message
    # cuDNN runs some small convolutions in float32 even where TF32 is allowed. PyTorch is then
    # more exact than its flags demand, and so the program must be too. With few outputs it can
    # also be more exact by luck. On the host, only generated kernels round to TF32.
    if options.tf32_convolutions and (plan.uses_tf32 if state.on_gpu else "tf32" in plan.needs):
        message = "Convolutions stay in float32: with TF32 the error was outside the bound."
        return replace(options, tf32_convolutions=False), message
    return None


def run(state: State) -> None:
    model = _load(state)
    wrapper = compiler.wrapper_path(state, model)
    compiler.check_may_write(state, wrapper)
    if state.on_gpu and state.job.options.get("survey", True):
        state.survey = Survey(state)
    captured = capture_model(state, model)
    candidate, options = Target(str(wrapper), model.name), _options(state)

    while True:
        plan = _write(state, model, captured, options)
        try:
            _check(state, model, captured, candidate)
            break
        except JobError as failure:
            if (retry := _more_exact(state, plan, cause := failure.findings[0])) is None:
                raise
        options, message = retry[0], f"{retry[1]} The plan before: {cause.message}"
        state.findings.append(Finding("replanned", "info", message, model.target.file, model.line))
        state.precision, state.evidence = options.precision, Evidence()
    if state.job.options.get("kernelbench"):
        write_model_new(state, model, wrapper)


def _adopt_mode(state: State, model: ModelUnderTest, pair: GeneratedModule) -> None:
    """A pair is checked the way that it was stitched to be served."""
    served, given = pair.record.served, state.job.options
    training = bool(served.get("training") or given.get("training"))
    autocast = given.get("autocast") or served.get("autocast", (None, None))[1]
    state.job = replace(state.job, options=given | {"training": training, "autocast": autocast})
    model.mode = replace(model.mode, training=training, autocast=autocast)
    if isinstance(model, Part):
        model.parent.mode = model.mode
    named = [f"{name}:{axis}" for name, axis in pair.record.open_axes()]
    state.job = replace(state.job, settings=replace(state.job.settings, dynamic=named))


def verify(state: State) -> None:
    model = _load(state)
    candidate = state.job.candidate
    if candidate is None:
        wrapper = compiler.wrapper_path(state, model)
        if not wrapper.is_file():
            message = f"There is no {wrapper.name} to verify. `stitch run` writes it."
            raise JobError.of(Status.BAD_INPUT, "no-pair", message, model.target.file, model.line)
        candidate = Target(str(wrapper), model.name)
    if pair := GeneratedModule.at(candidate.path):
        pair.start_building(state)
        _adopt_mode(state, model, pair)
    try:
        captured = capture_model(state, model)
    except JobError as failure:
        if failure.findings[0].code != "cannot-capture":
            raise
        captured = None  # the reference then runs as it is, cast to float64
    _check(state, model, captured, candidate)
