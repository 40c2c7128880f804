"""An editor for tests: a pytest-lsp client, talking to a real server."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import pytest_lsp
import torch
from lsprotocol import types

PASSED = "verified, " if torch.cuda.is_available() else "checked on the CPU"
PATIENCE = 240
"""Seconds. It only keeps a broken test from hanging."""


def require(is_present, what):
    """CI installs everything, so there a missing program is a failure."""
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def descendants_with(entry, text):
    """The processes below this one that have `text` in that entry of /proc."""
    parents, family, found = {}, [os.getpid()], []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    for member in family:
        family += (pid for pid, parent in parents.items() if parent == member)
    for pid in family[1:]:
        with suppress(OSError):
            found += [pid] * (text.encode() in Path(f"/proc/{pid}/{entry}").read_bytes())
    return found


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


def _document(path):
    return types.TextDocumentIdentifier(uri=path.as_uri())


def _at(line):
    return types.Position(line=line - 1, character=0)


class Editor:
    """Lines are counted from 1. Like Neovim, it neither saves nor reloads a buffer by itself."""

    def __init__(self):
        self.client = client = pytest_lsp.make_test_lsp_client()
        self.buffers, self.pairs, self.questions, self.agrees = {}, [], [], True
        self.refreshes, self.states = 0, []
        # lsprotocol's own hook takes every code action that has a command for a bare command.
        converter = client.protocol._converter
        converter.register_structure_hook(
            types.Command | types.CodeAction,
            lambda data, _: converter.structure(
                data, types.CodeAction if "kind" in data else types.Command
            ),
        )

        @client.feature(types.WORKSPACE_CODE_LENS_REFRESH)
        def refresh(_):
            self.refreshes += 1

        @client.feature("stitch/status")
        def status(params):
            self.pairs = params.pairs
            self.states += (pair.text for pair in params.pairs)

        @client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
        async def ask(params):
            self.questions.append(params.message)
            await until(lambda: self.agrees is not None)  # None leaves it unanswered
            return params.actions[0 if self.agrees else -1]

        @client.feature(types.WORKSPACE_APPLY_EDIT)
        def apply(params):
            ((uri, edits),) = params.edit.changes.items()
            (path,) = (path for path in self.buffers if path.as_uri() == uri)
            lines = self.buffers[path].split("\n")
            for edit in edits:
                line, at = lines[edit.range.start.line], edit.range.start
                lines[at.line] = line[: at.character] + edit.new_text + line[at.character :]
            self.set_text(path, "\n".join(lines))
            return types.ApplyWorkspaceEditResult(applied=True)

    def open(self, path):
        text = self.buffers[path] = path.read_bytes().decode("utf-8-sig")
        item = types.TextDocumentItem(uri=path.as_uri(), language_id="", version=1, text=text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(text_document=item))
        return path

    def set_text(self, path, text):
        self.buffers[path] = text
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                text_document=types.VersionedTextDocumentIdentifier(uri=path.as_uri(), version=2),
                content_changes=[types.TextDocumentContentChangeWholeDocument(text=text)],
            )
        )

    def type(self, path, old, new):
        assert old in self.buffers[path]
        self.set_text(path, self.buffers[path].replace(old, new, 1))

    def reload(self, path):
        self.set_text(path, path.read_text())

    def save(self, path, reason=types.TextDocumentSaveReason.Manual):
        self.client.text_document_will_save(
            types.WillSaveTextDocumentParams(text_document=_document(path), reason=reason)
        )
        path.write_bytes(self.buffers[path].encode())
        self.client.text_document_did_save(
            types.DidSaveTextDocumentParams(text_document=_document(path))
        )

    def configure(self, **settings):
        params = types.DidChangeConfigurationParams(settings={"stitch": settings})
        self.client.workspace_did_change_configuration(params)

    def execute(self, command, path=None, *rest, **options):
        arguments = [path.as_uri(), *rest] if path else []
        params = types.ExecuteCommandParams(command=f"stitch.{command}", arguments=arguments)
        method = types.WORKSPACE_EXECUTE_COMMAND
        return asyncio.ensure_future(
            self.client.protocol.send_request_async(method, params, **options)
        )

    def invoke(self, command):
        params = types.ExecuteCommandParams(command=command.command, arguments=command.arguments)
        return self.client.workspace_execute_command_async(params)

    async def actions(self, path, line, end=None):
        found = await self.client.text_document_code_action_async(
            types.CodeActionParams(
                text_document=_document(path),
                range=types.Range(start=_at(line), end=_at(end or line)),
                context=types.CodeActionContext(diagnostics=[]),
            )
        )
        return {a.title: a if isinstance(a, types.Command) else a.command for a in found}

    async def lenses(self, path):
        """The titles on each line."""
        params, rows = types.CodeLensParams(text_document=_document(path)), {}
        for lens in await self.client.text_document_code_lens_async(params):
            rows.setdefault(lens.range.start.line + 1, []).append(lens.command.title)
        return rows

    async def hints(self, path):
        whole = types.Range(start=_at(1), end=_at(100_000))
        params = types.InlayHintParams(text_document=_document(path), range=whole)
        hints = await self.client.text_document_inlay_hint_async(params)
        return {hint.position.line + 1: hint for hint in hints}

    async def hover(self, path, line):
        params = types.HoverParams(text_document=_document(path), position=_at(line))
        found = await self.client.text_document_hover_async(params)
        return found and found.contents.value

    async def locations(self, path, line):
        params = types.DefinitionParams(text_document=_document(path), position=_at(line))
        return await self.client.text_document_definition_async(params) or []

    async def definitions(self, path, line):
        found = await self.locations(path, line)
        return [(place.uri, place.range.start.line + 1) for place in found]

    def diagnostics(self, path, code=None):
        shown = self.client.diagnostics.get(path.as_uri(), ())
        return [each for each in shown if code in (None, each.code)]

    async def state(self, words):
        await until(lambda: any(words in pair.text for pair in self.pairs))

    async def rest(self):
        """Until a check that was going to start would have, and none is under way."""
        await asyncio.sleep(0.6)
        await until(lambda: all(pair.kind != "busy" for pair in self.pairs))

    @property
    def jobs(self):
        """The title of each that has begun."""
        return [reports[0].title for reports in self.client.progress_reports.values() if reports]


@asynccontextmanager
async def editing(root: Path, encoding="utf-16", environment=None, is_basic=False, **settings):
    """What the server stores, and the user's own settings, are in a folder beside `root`."""
    editor, home = Editor(), str(root.with_name(f"{root.name}-home"))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI", "STITCH_M"))}
    folders = dict.fromkeys(("XDG_STATE_HOME", "XDG_CONFIG_HOME", "STITCH_DATA_DIR"), home)
    variables = inherited | folders | (environment or {})
    await editor.client.start_io(sys.executable, "-m", "stitch_server", "serve", env=variables)
    capabilities = types.ClientCapabilities(
        general=types.GeneralClientCapabilities(position_encodings=[encoding]),
        window=types.WindowClientCapabilities(
            work_done_progress=True,
            show_document=types.ShowDocumentClientCapabilities(support=True),
        ),
        experimental={"stitch/status": True},
    )
    if not is_basic:
        kinds = types.ClientCodeActionKindOptions(value_set=["quickfix", "refactor.rewrite"])
        capabilities.workspace = types.WorkspaceClientCapabilities(
            apply_edit=True, code_lens=types.CodeLensWorkspaceClientCapabilities(True)
        )
        capabilities.text_document = types.TextDocumentClientCapabilities(
            hover=types.HoverClientCapabilities(content_format=[types.MarkupKind.Markdown]),
            code_action=types.CodeActionClientCapabilities(
                code_action_literal_support=types.ClientCodeActionLiteralOptions(kinds)
            ),
        )
    try:
        await editor.client.initialize_session(
            types.InitializeParams(
                capabilities=capabilities, root_uri=root.as_uri(), initialization_options=settings
            )
        )
        yield editor
        assert not [m for m in editor.client.log_messages if m.type == types.MessageType.Error]
    finally:
        await editor.client.shutdown_session()
        await editor.client.stop()
