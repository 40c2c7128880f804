"""Says how much of the work a candidate took from PyTorch."""

from stitch_agents.jobs import Finding
from stitch_agents.verifier.evidence import Evidence
from stitch_agents.verifier.generated import GeneratedModule


def report_coverage(
    evidence: Evidence, where: tuple[str, int] | None, original: int, left: int
) -> None:
    """From the operators that PyTorch ran in one call of each. `where` is a hand-written one."""
    evidence.coverage = max(0.0, 1 - left / original) if original else float(left == 0)
    if evidence.coverage == 0 and where:
        message = "All of the work ran in PyTorch: the candidate replaces no operator."
        evidence.findings.append(Finding("no-coverage", "warning", message, *where))


def fallback_findings(generated: GeneratedModule) -> list[Finding]:
    return [
        Finding(
            "fallback",
            "warning",
            f"{call['operator']} runs in PyTorch, between CUDA segments.",
            str(generated.cuda),
            generated.line_of(step),
        )
        for step, call in generated.record.fallbacks.items()
    ]
