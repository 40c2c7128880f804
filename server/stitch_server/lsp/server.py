"""The protocol's methods. Each passes straight on to the part that knows the answer.

No workspace code runs until the user invokes a command there, and then only in a worker.
"""

import logging
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInternalError, JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer
from pygls.protocol import LanguageServerProtocol
from pygls.protocol.language_server import lsp_method

from stitch_agents.jobs import Target
from stitch_agents.jobs.workers.pool import Pool
from stitch_runtime import last_run
from stitch_server.lsp import commands, transport
from stitch_server.lsp.documents import path_of
from stitch_server.lsp.preferences import read_preferences
from stitch_server.lsp.runner import Runner
from stitch_server.lsp.session import Session
from stitch_server.lsp.views import offers, timings
from stitch_server.lsp.views.display import Display
from stitch_server.lsp.views.links import counterparts
from stitch_server.lsp.watcher import Watcher


def _version() -> str:
    try:
        return metadata.version("stitch-ls")
    except metadata.PackageNotFoundError:
        return "unknown"


class _Protocol(LanguageServerProtocol):
    """pygls's own way to run a command takes no optional argument, and cannot be cancelled."""

    _server: "StitchServer"

    @lsp_method(types.WORKSPACE_EXECUTE_COMMAND)
    async def lsp_workspace__execute_command(  # type: ignore[override]
        self, params: types.ExecuteCommandParams
    ) -> Any:
        return await self._server.commands.execute(params.command, [*(params.arguments or ())])


class StitchServer(LanguageServer):
    def __init__(self, pool: Pool) -> None:
        # With whole texts there are no edit positions to misread.
        whole = types.TextDocumentSyncKind.Full
        super().__init__(
            "stitch", _version(), text_document_sync_kind=whole, protocol_cls=_Protocol
        )
        self.pool, self.session = pool, Session(self, self.show)
        self.commands = commands.Commands(self.session, Runner(self.session, pool))
        self.display = Display(self, self.session)

    @cached_property
    def _watcher(self) -> Watcher:
        return Watcher(self._changed_on_disk)

    @cached_property
    def _fallbacks(self) -> Path:
        """Where the user's own programs note that a generated module fell back."""
        with suppress(OSError):
            last_run.folder().mkdir(parents=True, exist_ok=True)
        return last_run.folder()

    def _changed_on_disk(self, path: Path) -> None:
        if path.parent == self._fallbacks:
            self.display.show()
        else:
            self.commands.checks.changed_on_disk(path)

    def show(self) -> None:
        session = self.session
        files = set(session.documents.opened).union(
            *(unit.files for unit in session.index.pairs),
            *(report.files for report in session.board.reports),
        )
        self._watcher.watch({self._fallbacks, *(path.parent for path in files)})
        self.display.show()

    def report_server_error(self, error: Exception, source: object) -> None:
        """pygls has logged it. To report a failure to send by sending would never end."""
        if source is not JsonRpcInternalError and not isinstance(error, JsonRpcInvalidParams):
            self.session.client.log_failure(str(error))

    def configure(self, given: object) -> None:
        self.session.preferences, problems = read_preferences(given)
        for problem in problems:
            self.session.client.say(problem, types.MessageType.Warning)

    async def ask_for_settings(self) -> None:
        if self.session.client.can("workspace.configuration"):
            wanted = types.ConfigurationParams(items=[types.ConfigurationItem(section="stitch")])
            with suppress(JsonRpcException):
                for given in filter(None, await self.workspace_configuration_async(wanted)):
                    self.configure(given)


def _path(params: Any) -> Path | None:
    return path_of(params.text_document.uri)


def _add_lifecycle(server: StitchServer) -> None:
    session = server.session

    @server.feature(types.INITIALIZE)
    def initialize(params: types.InitializeParams) -> None:
        server.configure(params.initialization_options)

    @server.feature(types.INITIALIZED)
    async def initialized(_: types.InitializedParams) -> None:
        await session.index.scan()
        session.board.recall(session.index.pairs)
        await server.ask_for_settings()
        server.show()
        if session.client.can("workspace.did_change_configuration.dynamic_registration"):
            wanted = types.Registration(
                id="settings", method=types.WORKSPACE_DID_CHANGE_CONFIGURATION
            )
            server.client_register_capability(types.RegistrationParams(registrations=[wanted]))

    @server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
    async def folders_changed(_: types.DidChangeWorkspaceFoldersParams) -> None:
        await session.index.scan()
        server.show()

    @server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
    async def settings_changed(params: types.DidChangeConfigurationParams) -> None:
        if isinstance(params.settings, dict) and "stitch" in params.settings:
            server.configure(params.settings["stitch"])
        else:
            await server.ask_for_settings()
        server.show()

    @server.feature(types.SHUTDOWN)
    async def shutdown(_: None) -> None:
        await session.activities.end_all()

    for name in commands.NAMES:  # this only announces them: `_Protocol` runs them
        server.command(name)(lambda: None)


def _add_documents(server: StitchServer) -> None:
    session, checks = server.session, server.commands.checks

    async def discover(path: Path) -> None:
        await session.index.look_around(path)
        session.board.recall(session.index.depending_on(path))
        if any(map(session.may_run, session.index.depending_on(path))):
            server.pool.warm()
        server.show()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenTextDocumentParams) -> None:
        if path := session.documents.update(params.text_document.uri):
            session.activities.spawn(discover(path))
            checks.edited(path)

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: types.DidChangeTextDocumentParams) -> None:
        if path := session.documents.update(params.text_document.uri):
            checks.edited(path)
            server.display.show(path)

    @server.feature(types.TEXT_DOCUMENT_WILL_SAVE)
    def will_save(params: types.WillSaveTextDocumentParams) -> None:
        if path := _path(params):
            is_automatic = params.reason != types.TextDocumentSaveReason.Manual
            checks.will_save(path, is_automatic=is_automatic)

    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def saved(params: types.DidSaveTextDocumentParams) -> None:
        if path := _path(params):
            session.documents.saved(path)
            checks.saved(path)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        if path := _path(params):
            session.documents.close(path)
            session.board.forget((Target(str(path)), None))
            session.unfinished = {
                k: u for k, u in session.unfinished.items() if u.target.path != path
            }
            server.show()


def _add_questions(server: StitchServer) -> None:
    session = server.session
    kinds = types.CodeActionOptions(code_action_kinds=[*offers.KINDS])

    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, kinds)
    def code_action(params: types.CodeActionParams) -> list[types.CodeAction] | list[types.Command]:
        found = offers.actions(session, path, params) if (path := _path(params)) else []
        if session.client.can("text_document.code_action.code_action_literal_support"):
            return found
        return [action.command for action in found if action.command]

    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    async def code_lens(params: types.CodeLensParams) -> list[types.CodeLens]:
        await session.index.settled()
        path = _path(params)
        return offers.lenses(session, path) if path and session.preferences.code_lens else []

    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
    def inlay_hint(params: types.InlayHintParams) -> list[types.InlayHint]:
        path, lines = _path(params), range(params.range.start.line, params.range.end.line + 1)
        return (
            timings.hints(session, path, lines) if path and session.preferences.inlay_hints else []
        )

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover(params: types.HoverParams) -> types.Hover | None:
        return (
            timings.hover(session, path, params.position.line) if (path := _path(params)) else None
        )

    @server.feature(types.TEXT_DOCUMENT_DEFINITION)
    async def definition(params: types.DefinitionParams) -> list[types.Location] | None:
        await session.index.settled()
        links = counterparts(session, path, params.position.line) if (path := _path(params)) else []
        return [session.documents.location(link.path, link.line) for link in links] or None


def serve_stdio() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    # Editors often cancel a request whose reply is on its way, and show our log as errors.
    logging.getLogger("pygls.protocol.json_rpc").addFilter(
        lambda record: not record.getMessage().startswith("Cancel notification for unknown")
    )
    with Pool() as pool:
        server = StitchServer(pool)
        for add in (_add_lifecycle, _add_documents, _add_questions):
            add(server)
        transport.serve(server.protocol)
