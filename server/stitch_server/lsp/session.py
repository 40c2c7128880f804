"""All that the server knows of one editor window."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pygls.lsp.server import LanguageServer

from stitch_server.lsp.activities import Activities, Activity
from stitch_server.lsp.board import Board
from stitch_server.lsp.client import Client
from stitch_server.lsp.consent import Consent
from stitch_server.lsp.documents import Documents, path_of
from stitch_server.lsp.index import Index
from stitch_server.lsp.preferences import Preferences
from stitch_server.lsp.syntax.project import Project
from stitch_server.lsp.units import Key, Unit


class Session:
    def __init__(self, server: LanguageServer, show: Callable[[], None]) -> None:
        self._server = server
        self.show = show
        """Brings the editor up to date."""
        self.preferences = Preferences()
        self.consent = Consent()
        self.documents = Documents(server)
        self.client = Client(server, self.documents)
        self.index = Index(self.roots)
        self.board = Board(self.documents)
        self.activities = Activities(show, self.client.log_failure)
        self.unfinished: dict[Key, Unit] = {}
        """Those that the user asked to stitch, and that go on at the next save."""
        self.unseen = set[Path]()
        """Files whose unsaved edits a job has passed over, or was refused for."""

    def roots(self) -> list[Path]:
        workspace = self._server.workspace
        uris = [folder.uri for folder in workspace.folders.values()] or [workspace.root_uri or ""]
        return [*filter(None, map(path_of, uris))]

    def workspace_of(self, path: Path) -> Path:
        """For a file outside every workspace folder, its own folder."""
        return max(filter(path.is_relative_to, self.roots()), default=path.parent)

    def _workspaces(self, unit: Unit) -> set[Path]:
        """Those whose code a check of this unit runs."""
        files = [unit.target, unit.candidate, unit.parent, unit.declared]
        return {self.workspace_of(Path(each.file)) for each in files if each}

    def may_run(self, unit: Unit) -> bool:
        return all(map(self.consent.is_given, self._workspaces(unit)))

    def allow(self, unit: Unit) -> None:
        for workspace in self._workspaces(unit):
            self.consent.give(workspace)

    async def ask(
        self, activity: Activity, question: str, detail: str, choices: Sequence[str]
    ) -> str | None:
        """An editor may hide the question, so the lens and the status bar say that one waits."""
        activity.is_asking = True
        self.show()
        try:
            return await self.client.ask(question, detail, choices)
        finally:
            activity.is_asking = False
            self.show()

    def project(self) -> Project:
        """As the editor shows it."""
        return Project(self.documents.text, self.roots())

    def unsaved(self, unit: Unit) -> list[Path]:
        opened = self.documents.opened
        return [path for path in opened if path in unit.files and self.documents.is_unsaved(path)]
