"""Sends the editor what has changed, and nothing else."""

from collections.abc import Iterable
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from stitch_server.lsp.session import Session
from stitch_server.lsp.views.diagnostics import diagnostics, files_with_findings
from stitch_server.lsp.views.states import state_of


class Display:
    def __init__(self, server: LanguageServer, session: Session) -> None:
        self._server, self._session = server, session
        self._published: dict[Path, tuple[str, list[types.Diagnostic]]] = {}
        self._last: dict[str, object] = {}
        self._fallbacks: list[str | None] = []

    def _send(self, uri: str, found: list[types.Diagnostic]) -> None:
        params = types.PublishDiagnosticsParams(uri=uri, diagnostics=found)
        self._server.text_document_publish_diagnostics(params)

    def _publish(self, paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            now = self._session.documents.uri(path), diagnostics(self._session, path)
            before = self._published.pop(path, None)
            if before and (before[0] != now[0] or not now[1]):
                self._send(before[0], [])
            if now[1]:
                self._published[path] = now
                if now != before:
                    self._send(*now)

    def _has_changed(self, what: str, now: object) -> bool:
        before, self._last[what] = self._last.get(what), now
        return before != now

    def show(self, edited: Path | None = None) -> None:
        """Everything, or only what an edit to that buffer can change."""
        session, opened = self._session, self._session.documents.opened
        paths = files_with_findings(session) | self._published.keys()
        self._publish(paths & {edited} if edited else paths)

        others = (
            *(report.unit for report in session.board.reports),
            *(activity.unit for activity in session.activities),
            *session.unfinished.values(),
        )
        units = {unit.key: unit for unit in (*others, *session.index.pairs)}.values()
        statuses = [
            {"name": unit.name, "kind": state.kind, "text": state.text, "uris": uris}
            for unit in units
            if (uris := [session.documents.uri(path) for path in opened if path in unit.files])
            if (state := state_of(session, unit))
        ]
        reports = session.board.profiles.values()
        timings = [(id(report), report.is_outdated) for report in reports], session.preferences
        if self._has_changed("statuses", statuses):
            session.client.show_status(statuses)
        can = session.client.can
        if not edited:
            self._fallbacks = [unit.fallback_cause() for unit in session.index.pairs]
        if self._has_changed("lenses", (statuses, timings, self._fallbacks)) and can(
            "workspace.code_lens.refresh_support"
        ):
            self._server.workspace_code_lens_refresh(None)
        if self._has_changed("hints", timings) and can("workspace.inlay_hint.refresh_support"):
            self._server.workspace_inlay_hint_refresh(None)
