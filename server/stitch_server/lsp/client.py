"""What the server asks of the editor. Each request copes with a client that lacks it."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

from stitch_agents.jobs.workers.pool import Progress
from stitch_server import wording
from stitch_server.lsp.documents import Documents

ASK, SAVE, STATUS = "stitch/ask", "stitch/save", "stitch/status"


class Client:
    def __init__(self, server: LanguageServer, documents: Documents) -> None:
        self._server, self._documents = server, documents

    def _capability(self, capability: str) -> object:
        found: object = self._server.client_capabilities
        for name in capability.split("."):
            found = getattr(found, name, None)
        return found

    def can(self, capability: str) -> bool:
        return bool(self._capability(capability))

    @property
    def shows_markdown(self) -> bool:
        kinds = self._capability("text_document.hover.content_format")
        return isinstance(kinds, Sequence) and types.MarkupKind.Markdown in kinds

    def takes(self, method: str) -> bool:
        """For what Stitch adds to the protocol."""
        extensions = self._server.client_capabilities.experimental
        return isinstance(extensions, dict) and bool(extensions.get(method))

    def say(self, message: str, kind: types.MessageType = types.MessageType.Info) -> None:
        params = types.ShowMessageParams(type=kind, message=wording.for_editor(message))
        self._server.window_show_message(params)

    def log(self, message: str, kind: types.MessageType = types.MessageType.Log) -> None:
        self._server.window_log_message(types.LogMessageParams(type=kind, message=message))

    def log_failure(self, detail: str) -> None:
        self.log(f"Stitch itself failed: {detail}", types.MessageType.Error)

    async def ask(self, question: str, detail: str, choices: Sequence[str]) -> str | None:
        """None if the user takes none of them."""
        with suppress(JsonRpcException):
            if self.takes(ASK):
                fields = {"message": question, "detail": detail, "choices": [*choices]}
                title = await self._server.protocol.send_request_async(ASK, fields)
            else:
                params = types.ShowMessageRequestParams(
                    type=types.MessageType.Warning,
                    message=f"{question}\n\n{detail}".strip(),
                    actions=[types.MessageActionItem(title=each) for each in (*choices, "Cancel")],
                )
                chosen = await self._server.window_show_message_request_async(params)
                title = chosen and chosen.title
            return next((choice for choice in choices if choice == title), None)
        return None

    def open(self, path: Path) -> None:
        if self.can("window.show_document.support"):
            uri = self._documents.uri(path)
            self._server.window_show_document(types.ShowDocumentParams(uri=uri, take_focus=True))

    @property
    def can_insert(self) -> bool:
        return self.can("workspace.apply_edit")

    async def insert(self, path: Path, *texts: tuple[types.Position, str]) -> bool:
        edits = [types.TextEdit(types.Range(at, at), text) for at, text in texts]
        changes = types.WorkspaceEdit(changes={self._documents.uri(path): edits})
        with suppress(JsonRpcException):
            params = types.ApplyWorkspaceEditParams(edit=changes, label="Stitch")
            return (await self._server.workspace_apply_edit_async(params)).applied
        return False

    async def save(self, paths: Iterable[Path]) -> None:
        if self.takes(SAVE) and (uris := [*map(self._documents.uri, paths)]):
            with suppress(JsonRpcException):
                await self._server.protocol.send_request_async(SAVE, {"uris": uris})

    def show_status(self, pairs: list[dict[str, Any]]) -> None:
        if self.takes(STATUS):
            self._server.protocol.notify(STATUS, {"pairs": pairs})

    @asynccontextmanager
    async def progress(self, title: str, cancel: Callable[[], None]) -> AsyncIterator[Progress]:
        """The reporter may be called from any thread. `cancel` is called if the user asks."""
        bars, token = self._server.work_done_progress, str(uuid.uuid4())
        loop = asyncio.get_running_loop()
        if self.can("window.work_done_progress"):
            with suppress(JsonRpcException):
                await bars.create_async(token)
        if token in bars.tokens:
            bars.tokens[token].add_done_callback(lambda _: cancel())
            bars.begin(token, types.WorkDoneProgressBegin(title=title, cancellable=True))

        def show(stage: str) -> None:
            if token in bars.tokens:
                bars.report(token, types.WorkDoneProgressReport(message=stage, cancellable=True))

        def report(stage: str) -> None:
            loop.call_soon_threadsafe(show, stage)

        try:
            yield report
        finally:
            if token in bars.tokens:
                bars.end(token, types.WorkDoneProgressEnd())
