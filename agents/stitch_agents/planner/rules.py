"""The built-in Planner: compiles at the precision asked for, and more exactly after a miss."""

from dataclasses import replace

from stitch_agents.coder.compiler import wrapper_path
from stitch_agents.jobs import Finding, Result, Run
from stitch_agents.models.capturing import refusal
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.planner import autotuner
from stitch_agents.planner.devices import for_device
from stitch_agents.planner.summary import summary
from stitch_agents.planner.tf32_probe import min_tf32_batch
from stitch_agents.profiling.survey import Survey
from stitch_agents.verifier import gpu_lock
from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.export import Captured
from stitch_compiler.ir.graph import Compute, Fallback, Matmul
from stitch_compiler.options import Options
from stitch_compiler.passes.folded_norms import has_folded_norms
from stitch_compiler.passes.narrow_tf32 import has_narrowed
from stitch_compiler.plan import Plan, plan
from stitch_profiles.gpus import Device
from stitch_profiles.records import Profile
from stitch_profiles.sinks import device_facts
from stitch_runtime import abi
from stitch_runtime.record import read_record
from stitch_runtime.requirements import precision_flags

_IMPRECISE = {"wrong-result", "step-diverges"}


def _first_options(context: Context) -> Options:
    flags = precision_flags()
    options = Options(
        context.job.precision or "match",
        tf32_convolutions=bool(flags & abi.TF32_CONV),
        tf32_matmuls=bool(flags & abi.TF32_MATMUL),
    )
    return for_device(options, Device(**device_facts())) if context.on_gpu else options


def _with_winners(options: Options, context: Context, model: ModelUnderTest) -> Options:
    """Those of the module that this one replaces, and else those that this GPU is known for."""
    if not context.on_gpu:
        return options
    earlier = read_record(wrapper_path(context.job, model))
    recorded = earlier.choices.get(options.gpu, {}) if earlier else {}
    return replace(options, winners=autotuner.recall(context.device) | recorded)


def _with_less_tf32(context: Context, plan: Plan) -> tuple[Options, str]:
    """Without it at the small batch sizes where PyTorch is, or else at all."""
    if context.on_gpu and plan.options.min_tf32_batch == 1:
        with gpu_lock.using(context.device):
            least = min_tf32_batch(plan.captured, context.device)
        if least > 1:
            message = f"Convolutions use TF32 only from a batch size of {least} on, as in PyTorch."
            return replace(plan.options, min_tf32_batch=least), message
    message = "Convolutions stay in float32: with TF32 the error was outside the tolerance."
    return replace(plan.options, tf32_convolutions=False, min_tf32_batch=1), message


def _more_exact(context: Context, plan: Plan, failure: Finding) -> tuple[Options, str] | None:
    """What to plan with after this failure, and what to tell the user."""
    options = plan.options
    if failure.code == "cannot-judge" and options.precision == "fast":
        message = (
            "This is a `match` module: the `fast` tolerance cannot tell right from wrong here."
        )
        return replace(options, precision="match"), message
    if failure.code == "loose-bound" and options.folds_norms and has_folded_norms(plan.graph):
        message = "Norms keep kernels of their own: folded, they left too few tensors to check."
        return replace(options, folds_norms=False), message
    if failure.code not in _IMPRECISE:
        return None
    # Autocast leaves some matmuls in float32, and rounds elsewhere than fused kernels do.
    if options.rounds_to_bfloat16 and plan.uses_16_bits:
        message = "Planned as for `match`: in 16 bits the error was outside the tolerance."
        return replace(options, bfloat16=False), message
    if options.folds_norms and has_folded_norms(plan.graph):
        message = "Norms keep kernels of their own: folded, the error was outside the tolerance."
        return replace(options, folds_norms=False), message
    if plan.graph.has_folded_scales:
        message = "Scales stay out of 16-bit weights: folded, the error was outside the tolerance."
        return replace(options, folds_scales=False), message
    if "tf32_matmul" in plan.needs:
        if has_narrowed(plan.graph):
            message = "Matmuls stay in TF32: in float16 the error was outside the tolerance."
            return replace(options, narrows_tf32=False), message
        # cuBLASLt runs some matmuls in float32 even where TF32 is allowed.
        message = "Matmuls are as exact as float32: with TF32 the error was outside the tolerance."
        return replace(options, tf32_matmuls=False), message
    # cuDNN runs some small convolutions in float32 even where TF32 is allowed. PyTorch is then
    # more exact than its flags demand, and so the program must be too. On the CPU, only
    # generated kernels round to TF32.
    if options.tf32_convolutions and (plan.uses_tf32 if context.on_gpu else "tf32" in plan.needs):
        return _with_less_tf32(context, plan)
    return None


def _fallbacks(made: Plan) -> list[Finding]:
    return [
        Finding(
            "fallback",
            "warning",
            f"{step.node.call['operator']} runs in PyTorch, between CUDA segments: "
            f"{step.node.reason}.",
            *step.anchor.place,
        )
        for step in made.steps
        if step.kind == "fallback" and isinstance(step.node, Fallback)
    ]


def _decoded_weights(made: Plan) -> list[Finding]:
    """One for each line whose matmuls have quantised weights that no kernel of theirs reads."""
    decoded = {n.out for n in made.graph.nodes if isinstance(n, Compute) and n.decodes}
    calls = (s for s in made.steps if isinstance(s.node, Matmul) and s.node.b in decoded)
    message = (
        "This quantised weight is decoded whole in each call, which is slower than a 16-bit one: "
        "no kernel reads its codes in this format, at these sizes and on this GPU."
    )
    places = dict.fromkeys(step.anchor.place for step in calls)
    return [Finding("decoded-whole", "warning", message, *place) for place in places]


class RulePlanner:
    def __init__(
        self, context: Context, model: ModelUnderTest, captured: Captured, survey: Survey | None
    ) -> None:
        self._survey = survey
        self._profile: Profile | None = None
        self._context, self._model, self._captured = context, model, captured
        self._plans: list[Plan] = []
        self._replans: list[Finding] = []

    @property
    def latest(self) -> Plan:
        return self._plans[-1]

    def summary(self) -> tuple[str, ...]:
        return summary(self.latest, self._profile)

    def findings(self) -> list[Finding]:
        return [*self._replans, *_fallbacks(self.latest), *_decoded_weights(self.latest)]

    def plan(self, verdict: Result | None) -> Plan | None:
        if verdict is None:
            options = _first_options(self._context)
            return self._compile(_with_winners(options, self._context, self._model))
        if verdict.correct:
            return None
        if (retry := _more_exact(self._context, self.latest, cause := verdict.findings[0])) is None:
            return None
        message, model = f"{retry[1]} The plan before: {cause.message}", self._model
        self._replans.append(Finding("replanned", "info", message, model.target.file, model.line))
        return self._compile(retry[0])

    def _planned(self, options: Options) -> Plan:
        self._context.report("Planning")
        try:
            with self._model.serving(self._context.device):
                return plan(self._captured, options)
        except CaptureError as error:
            raise refusal(self._context, self._model, error) from error

    def _compile(self, options: Options) -> Plan:
        context, made = self._context, self._planned(options)
        if self._survey:  # it must have left the GPU before anything is timed
            self._profile = self._survey.finish()
        request = context.job.request
        may_time = context.on_gpu and isinstance(request, Run) and request.tuned
        if may_time and not self._plans and (keys := autotuner.hottest(made)):
            context.report("Timing kernels")
            winners = autotuner.time_choices(made, keys, context.device)
            if not winners.items() <= made.chosen.items():
                made = self._planned(replace(options, winners=made.chosen | winners))
        self._plans.append(made)
        return made
