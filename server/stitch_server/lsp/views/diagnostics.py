"""Findings as diagnostics, on the text that they are about and on no other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lsprotocol import types

from stitch_agents.jobs import Finding
from stitch_runtime.source.steps import outline
from stitch_server import wording
from stitch_server.lsp.board import Report
from stitch_server.lsp.session import Session
from stitch_server.lsp.units import Unit
from stitch_server.lsp.views.links import Link, counterparts

MAX_LINKS = 4
_ANNOUNCED = ("edits-carried", "edits-kept")
"""News of one action, and no problem of any line."""
_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "info": types.DiagnosticSeverity.Information,
}


def _file(finding: Finding, unit: Unit) -> Path:
    return Path(finding.file).resolve() if finding.file else unit.target.path


def _on_kernels(session: Session, report: Report, finding: Finding) -> Iterator[Finding]:
    """A step's line is far from its kernel, which is what the user was editing."""
    cuda = report.draft or report.unit.cuda
    if cuda and finding.code == "step-diverges" and _file(finding, report.unit) == cuda:
        steps = outline(session.documents.text(cuda)).steps
        here = [step for step in steps if step.site.line == finding.line]
        # In a layer's function, the line has a step for each layer.
        for step in [s for s in here if f" {s.id} " in finding.message][:1] or here[:1]:
            message = f"Step {step.id}, which launches this kernel, gives a wrong result."
            yield from (replace(finding, message=message, line=line) for line in step.site.kernels)


def _shown(session: Session, report: Report) -> list[Finding]:
    if report.profile is None:
        own = [f for f in report.result.findings if f.code not in _ANNOUNCED]
        return own + [more for each in own for more in _on_kernels(session, report, each)]
    counts, top = Counter[str | None](), []
    for finding in report.hotspots:
        counts[finding.file] += 1
        if finding.file and counts[finding.file] <= session.preferences.hotspots:
            top.append(finding)
    return top


def files_with_findings(session: Session) -> set[Path]:
    return {
        *(path for report in session.board.reports for path in report.named_files),
        *(Path(problem.file or "") for problem in session.index.problems),
        *session.unseen,
    }


def _findings(session: Session, path: Path) -> Iterator[Finding]:
    def on_class(finding: Finding, unit: Unit) -> Finding:
        return replace(finding, line=session.project().outline(path).line_of(unit.name) + 1)

    for report in session.board.reports:
        for finding in _shown(session, report) if session.board.applies(report, path) else ():
            if _file(finding, report.unit) == path:
                yield finding if finding.file else on_class(finding, report.unit)
    for problem in session.index.problems:
        if problem.file == str(path) and session.documents.shows_saved(path):
            yield problem
    if path in session.unseen and session.documents.is_unsaved(path):
        yield Finding(
            "unsaved", "warning", "Stitch has not seen this file's unsaved edits.", None, 1
        )


def _links(session: Session, path: Path, finding: Finding) -> list[Link]:
    """Of a line's several steps, those that have the same kind of finding, if any has."""
    if finding.code in ("build-error", "launch-gap"):
        return []
    links = counterparts(session, path, (finding.line or 1) - 1)
    current = (report for report in session.board.reports if not report.is_outdated)
    others = (other for report in current for other in report.result.findings)
    same = {(other.file, other.line) for other in others if other.code == finding.code}
    return [link for link in links if (str(link.path), link.line + 1) in same] or links


def _convert(session: Session, path: Path, finding: Finding) -> types.Diagnostic:
    line = (finding.line or 1) - 1
    related = [
        types.DiagnosticRelatedInformation(
            location=session.documents.location(link.path, link.line),
            message=("The PyTorch line" if link.path.suffix == ".py" else "The CUDA")
            + (f" of step {link.step}" if link.step else ""),
        )
        for link in _links(session, path, finding)[:MAX_LINKS]
    ]
    return types.Diagnostic(
        range=session.documents.span(path, line),
        message=wording.for_editor(finding.message),
        severity=_SEVERITIES[finding.severity],
        code=finding.code,
        source="stitch",
        related_information=related or None,
    )


def diagnostics(session: Session, path: Path) -> list[types.Diagnostic]:
    distinct = {(f.line, f.message): f for f in _findings(session, path)}
    return [_convert(session, path, finding) for finding in distinct.values()]
