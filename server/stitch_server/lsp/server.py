"""Offers "Stitch to CUDA" on module classes, and runs the same jobs as the command line.

No workspace code runs until the user invokes a command, and then only in a worker.
"""

import asyncio
import tokenize
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from stitch_agents.jobs import Job, JobError, Result, Status, Target
from stitch_agents.settings import read_settings
from stitch_agents.workers.pool import Pool, RunningJob
from stitch_server import wording
from stitch_server.lsp.classes import module_classes
from stitch_server.lsp.diagnostics import Diagnostics
from stitch_server.lsp.progress import showing_progress

TITLE = "Stitch to CUDA"
RUN, VERIFY = "stitch.run", "stitch.verify"


def _version() -> str:
    try:
        return metadata.version("stitch-ls")
    except metadata.PackageNotFoundError:
        return "unknown"


class StitchServer(LanguageServer):
    def __init__(self, pool: Pool) -> None:
        # With whole texts there are no edit positions to misread.
        super().__init__(
            "stitch", _version(), text_document_sync_kind=types.TextDocumentSyncKind.Full
        )
        self._pool = pool
        self._diagnostics = Diagnostics(self)
        self._running: dict[Target, RunningJob] = {}

    def actions(self, params: types.CodeActionParams) -> list[types.CodeAction]:
        uri, wanted = params.text_document.uri, params.context.only
        kind = types.CodeActionKind.RefactorRewrite
        if not uri.startswith("file:") or (wanted and not any(kind.startswith(k) for k in wanted)):
            return []
        classes = module_classes(self.workspace.get_text_document(uri).source)
        first, last = params.range.start.line, params.range.end.line
        touched = [c for c in classes if c.first_line <= last and first <= c.last_line]
        return [
            types.CodeAction(
                title=TITLE,
                kind=kind,
                command=types.Command(title=TITLE, command=RUN, arguments=[uri, found.name]),
            )
            for found in touched[:1]
        ]

    def _job(self, command: Literal["run", "verify"], uri: str, target: Target) -> Job:
        if not target.path.is_file():
            raise JobError.of(Status.BAD_INPUT, "no-such-file", f"Save {target.path.name} first.")
        if document := self.workspace.text_documents.get(uri):
            try:
                with tokenize.open(target.path) as file:
                    saved = file.read()
            except (SyntaxError, ValueError):
                saved = None  # the job will name what is wrong with it
            shown = document.source.removeprefix("\ufeff").replace("\r\n", "\n")
            if saved is not None and saved.rstrip("\n") != shown.rstrip("\n"):
                message = f"{target.path.name} has unsaved edits. Save it, and try again."
                raise JobError.of(Status.BAD_INPUT, "unsaved", message, target.file)
        folder = self.workspace.root_path or str(target.path.parent)
        return Job(command, target, folder, read_settings(target))

    async def _wait(self, job: Job) -> Result | None:
        """None if a later job for the same target took its place."""
        if earlier := self._running.get(job.target):
            earlier.cancel()
        running = self._running[job.target] = self._pool.start(job)
        try:
            title = TITLE if job.command == "run" else "Verify"
            async with showing_progress(self, title, running.cancel) as report:
                result = await asyncio.to_thread(running.wait, report)
        finally:
            running.cancel()  # the request itself may have been cancelled
            is_current = self._running.get(job.target) is running
            if is_current:
                del self._running[job.target]
        return result if is_current else None

    async def perform(
        self, command: Literal["run", "verify"], uri: str, name: str
    ) -> dict[str, Any] | None:
        target = Target(to_fs_path(uri) or uri, name)
        try:
            result = await self._wait(self._job(command, uri, target))
        except JobError as error:
            result = Result(error.status, error.findings)
        if result is None or any(finding.code == "cancelled" for finding in result.findings):
            return None
        self._diagnostics.show(target, result.findings)
        self._announce(name, result)
        return result.to_json()

    def _announce(self, name: str, result: Result) -> None:
        if result.correct:
            details = [f"Error: {wording.accuracy(result)}.", f"Time: {wording.speed(result)}."]
        else:
            details = [finding.message for finding in result.findings[:1]]
        kind = {Status.CORRECT: types.MessageType.Info, Status.UNDECIDED: types.MessageType.Warning}
        self.window_show_message(
            types.ShowMessageParams(
                type=kind.get(result.status, types.MessageType.Error),
                message=" ".join([f"{name}: {wording.verdict(result)}.", *details]),
            )
        )
        window = self.client_capabilities.window
        if result.files and window and window.show_document and window.show_document.support:
            uri = self._diagnostics.uri(Path(result.files["cuda"]))
            self.window_show_document(types.ShowDocumentParams(uri=uri, take_focus=True))

    def cancel_all(self) -> None:
        for running in self._running.values():
            running.cancel()


def serve_stdio() -> None:
    with Pool() as pool:
        server = StitchServer(pool)
        kinds = types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.RefactorRewrite])

        @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, kinds)
        def code_action(params: types.CodeActionParams) -> list[types.CodeAction]:
            return server.actions(params)

        @server.command(RUN)
        async def run(uri: str, name: str) -> dict[str, Any] | None:
            return await server.perform("run", uri, name)

        @server.command(VERIFY)
        async def verify(uri: str, name: str) -> dict[str, Any] | None:
            return await server.perform("verify", uri, name)

        @server.feature(types.SHUTDOWN)
        def shutdown(_: None) -> None:
            server.cancel_all()

        server.start_io()
