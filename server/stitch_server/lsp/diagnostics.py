"""Shows each target's latest findings as diagnostics."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from stitch_agents.jobs import Finding, Target

_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "info": types.DiagnosticSeverity.Information,
}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig", "replace").split("\n")
    except OSError:
        return []


class Diagnostics:
    def __init__(self, server: LanguageServer) -> None:
        self._server = server
        self._shown: dict[Path, dict[Target, list[types.Diagnostic]]] = defaultdict(dict)

    def uri(self, path: Path) -> str:
        """The client's own spelling for a file that it has open, which may be through a link."""
        for uri in self._server.workspace.text_documents:
            if (known := to_fs_path(uri)) and Path(known).resolve() == path.resolve():
                return str(uri)
        return path.as_uri()

    def _convert(self, finding: Finding, lines: list[str]) -> types.Diagnostic:
        line = max((finding.line or 1) - 1, 0)
        text = lines[line].rstrip() if line < len(lines) else ""
        units = self._server.workspace.position_codec.client_num_units
        start, end = units(text[: len(text) - len(text.lstrip())]), units(text)
        return types.Diagnostic(
            range=types.Range(
                start=types.Position(line=line, character=start),
                end=types.Position(line=line, character=end),
            ),
            message=finding.message,
            severity=_SEVERITIES[finding.severity],
            code=finding.code,
            source="stitch",
        )

    def show(self, target: Target, findings: Iterable[Finding]) -> None:
        """Replace all that earlier jobs said of this target, in whichever files."""
        by_file = defaultdict(list)
        for finding in findings:
            by_file[Path(finding.file or target.file).resolve()].append(finding)
        stale = {path for path, shown in self._shown.items() if target in shown}
        for path in sorted({target.path.resolve(), *stale, *by_file}):
            lines = _lines(path)
            self._shown[path][target] = [self._convert(finding, lines) for finding in by_file[path]]
            merged = [each for shown in self._shown[path].values() for each in shown]
            self._server.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(uri=self.uri(path), diagnostics=merged)
            )
