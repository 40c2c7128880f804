"""The jobs: which agent acts when. Each ends by returning, if all is well, or by a `JobError`."""

from stitch_agents import coder, planner
from stitch_agents.jobs import Finding, JobError, Status, Target
from stitch_agents.state import Evidence, State
from stitch_agents.subject import Subject
from stitch_agents.verifier.verify import verify_candidate
from stitch_compiler.options import Options

_IMPRECISE = {"wrong-result", "step-diverges"}


def _load(state: State) -> Subject:
    state.report(f"Importing {state.job.target.path.name}", user_code=True)
    return Subject(state.job.target, state.job.settings.inputs)


def run(state: State) -> None:
    subject = _load(state)
    wrapper = coder.wrapper_path(state, subject)
    coder.check_may_write(state, wrapper)
    captured = planner.capture_subject(state, subject)
    candidate = Target(str(wrapper), subject.name)

    plan = planner.make_plan(state, subject, captured, Options(state.precision))
    coder.write_pair(state, subject, plan, wrapper)
    try:
        verify_candidate(state, subject, captured, candidate)
    except JobError as failure:
        # cuDNN runs some small convolutions in float32 even where TF32 is allowed. PyTorch is then
        # more exact than its flags demand, and so the program must be too.
        if not (
            state.on_gpu and planner.uses_tf32(plan) and failure.findings[0].code in _IMPRECISE
        ):
            raise
        message = "Convolutions stay in float32: with TF32 the error was outside the bound."
        state.findings.append(
            Finding("replanned", "info", message, subject.target.file, subject.line)
        )
        state.evidence = Evidence()
        options = Options(state.precision, tf32_convolutions=False)
        coder.write_pair(
            state, subject, planner.make_plan(state, subject, captured, options), wrapper
        )
        verify_candidate(state, subject, captured, candidate)


def verify(state: State) -> None:
    subject = _load(state)
    candidate = state.job.candidate
    if candidate is None:
        wrapper = coder.wrapper_path(state, subject)
        if not wrapper.is_file():
            message = f"There is no {wrapper.name} to verify. `stitch run` writes it."
            raise JobError.of(
                Status.BAD_INPUT, "no-pair", message, subject.target.file, subject.line
            )
        candidate = Target(str(wrapper), subject.name)
    try:
        captured = planner.capture_subject(state, subject)
    except JobError as failure:
        if failure.findings[0].code != "cannot-capture":
            raise
        captured = None  # the reference then runs as it is, cast to float64
    verify_candidate(state, subject, captured, candidate)
