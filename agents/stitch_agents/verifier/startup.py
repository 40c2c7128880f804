"""Takes a process for a candidate, constructs the candidate there, and gives it the weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from stitch_agents.jobs import Finding, Target
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import definition_line
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.judge import Judge
from stitch_agents.verifier.reference import Reference
from stitch_agents.verifier.standby import Process, Standby
from stitch_runtime.subclasses import plain_tensors


def start_candidate(
    context: Context,
    target: Target,
    generated: GeneratedModule | None,
    stack: ExitStack,
    under: Sequence[str],
    environment: dict[str, str] | None,
) -> Candidate:
    """It ends when `stack` closes."""
    ready = None if under else Standby.of(context).take()
    process = ready or Process(context, under, environment).warm(constructs=False)
    candidate = Candidate(context, target, process)
    stack.callback(candidate.stop)
    if generated:
        candidate.is_generated, candidate.where = True, (str(generated.cuda), 1)
    return candidate


def start_rival(context: Context, stack: ExitStack) -> Candidate | None:
    """The process of a rival that cannot share the candidate's. It ends when `stack` closes."""
    if not ((rival := context.job.rival) and rival.job and rival.job.candidate):
        return None
    job = replace(rival.job, sandbox=context.job.sandbox)
    own = replace(context, job=job, template=context.template.apart())
    started = Candidate(own, rival.job.candidate, Process(own).warm(constructs=False))
    stack.callback(started.stop)
    return started


def load_candidate(
    context: Context, candidate: Candidate, reference: Reference, judge: Judge
) -> None:
    context.report("Loading the candidate")
    candidate.load(reference.example)
    if not candidate.is_generated:
        target = candidate.target
        names = (target.name or "ModelNew", reference.model.name, "Model")
        lines = (definition_line(target.path, name, "forward") for name in names)
        candidate.where = (target.file, next((line for line in lines if line > 1), 1))
    theirs = judge.construct(candidate)
    entries = plain_tensors(reference.module.state_dict()).items()
    ours = {name: list(value.shape) for name, value in entries}
    if theirs != ours:
        judge.shares_weights = False
        differing = sorted(k for k in ours.keys() | theirs.keys() if ours.get(k) != theirs.get(k))
        message = (
            f"The state_dicts differ ({', '.join(differing[:3])}), so both modules were built "
            "from one seed instead. Weights and statistics could not be varied or reloaded."
        )
        judge.evidence.findings.append(
            Finding("weights-not-varied", "warning", message, *candidate.where)
        )
    judge.send_weights(candidate)
