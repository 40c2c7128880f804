"""Says how much of the work a candidate took from PyTorch."""

from stitch_agents.jobs import Finding
from stitch_agents.state import State
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.generated import GeneratedModule


def report_coverage(
    state: State, candidate: Candidate, pair: GeneratedModule | None, original: int, left: int
) -> None:
    """From the operators that PyTorch ran in one call of each."""
    evidence = state.evidence
    evidence.coverage = max(0.0, 1 - left / original) if original else float(left == 0)
    if pair and state.job.command == "verify":  # else the Planner has named them
        for step, call in pair.record.fallbacks.items():
            message = f"{call['operator']} runs in PyTorch, between CUDA segments."
            evidence.findings.append(
                Finding("fallback", "warning", message, str(pair.cuda), pair.line_of(step))
            )
    elif evidence.coverage == 0 and not (pair or "swapped" in state.job.options):
        message = "All of the work ran in PyTorch: the candidate replaces no operator."
        evidence.findings.append(Finding("no-coverage", "warning", message, *candidate.where))
