import asyncio
import os
import sys

import pytest
from lsprotocol import types

from helpers import SMALL_MODEL, edit, line_with, write

pytest_lsp = pytest.importorskip("pytest_lsp")

from stitch_server.lsp.classes import module_classes  # noqa: E402


def make_client():
    """lsprotocol's own hook takes every code action that has a command for a bare command."""
    client = pytest_lsp.make_test_lsp_client()
    converter = client.protocol._converter
    converter.register_structure_hook(
        types.Command | types.CodeAction,
        lambda data, _: converter.structure(data, types.CodeAction),
    )
    return client


SERVER = pytest_lsp.ClientServerConfig(
    server_command=[sys.executable, "-m", "stitch_server", "serve"], client_factory=make_client
)


@pytest_lsp.fixture(config=SERVER)
async def client(lsp_client: pytest_lsp.LanguageClient, tmp_path):
    window = types.WindowClientCapabilities(
        work_done_progress=True, show_document=types.ShowDocumentClientCapabilities(support=True)
    )
    capabilities = types.ClientCapabilities(window=window)
    await lsp_client.initialize_session(
        types.InitializeParams(capabilities=capabilities, root_uri=tmp_path.as_uri())
    )
    yield
    await lsp_client.shutdown_session()


def open_file(client, path, text=None):
    item = types.TextDocumentItem(
        uri=path.as_uri(), language_id="python", version=1, text=text or path.read_text()
    )
    client.text_document_did_open(types.DidOpenTextDocumentParams(text_document=item))


async def actions_at(client, path, text):
    at = types.Position(line=line_with(path, text) - 1, character=0)
    return await client.text_document_code_action_async(
        types.CodeActionParams(
            text_document=types.TextDocumentIdentifier(uri=path.as_uri()),
            range=types.Range(start=at, end=at),
            context=types.CodeActionContext(diagnostics=[]),
        )
    )


def execute(client, command, path):
    params = types.ExecuteCommandParams(command=command, arguments=[path.as_uri(), "Model"])
    return client.workspace_execute_command_async(params)


async def test_stitch_break_and_mend(client, tmp_path):
    marks = "open('imported', 'w').close(); print('noise')\n"
    source = write(
        tmp_path / "model.py",
        marks + SMALL_MODEL.replace("relu(self.fc(x))", "cumsum(self.fc(x), 1)  # 😀"),
    )
    cuda = tmp_path / "model_cuda.cu"
    open_file(client, source)
    assert list(await actions_at(client, source, "def get_inputs")) == []
    (action,) = await actions_at(client, source, "class Model")
    assert action.title == "Stitch to CUDA" and not (tmp_path / "imported").exists()

    params = types.ExecuteCommandParams(
        command=action.command.command, arguments=action.command.arguments
    )
    result = await client.workspace_execute_command_async(params)
    assert result["correct"] is True and cuda.is_file() and (tmp_path / "imported").exists()
    (fallback,) = client.diagnostics[source.as_uri()]
    line = source.read_text().split("\n")[fallback.range.start.line]
    assert fallback.code == "fallback" and "cumsum" in line
    assert (fallback.range.start.character, fallback.range.end.character) == (8, len(line) + 1)
    assert "Correct on" in client.messages[-1].message
    (reports,) = client.progress_reports.values()
    assert "Planning" in [getattr(report, "message", None) for report in reports]

    edit(cuda, "* 2.0f", "* 3.0f")
    assert (await execute(client, "stitch.verify", source))["correct"] is False
    assert [shown.uri for shown in client.shown_documents] == [cuda.as_uri()]
    errors = [
        d for d in client.diagnostics[cuda.as_uri()] if d.severity == types.DiagnosticSeverity.Error
    ]
    assert errors[0].range.start.line == line_with(cuda, 'step("norm"') - 1

    edit(cuda, "* 3.0f", "* 2.0f")
    assert (await execute(client, "stitch.verify", source))["correct"] is True
    assert [d.code for d in client.diagnostics[cuda.as_uri()]] == ["fallback"]
    assert list(client.diagnostics[source.as_uri()]) == []


async def test_unsaved_edits_are_not_ignored(client, tmp_path):
    source = write(tmp_path / "model.py", SMALL_MODEL)
    open_file(client, source, source.read_text().replace("* 2", "* 3"))
    await execute(client, "stitch.run", source)
    assert [d.code for d in client.diagnostics[source.as_uri()]] == ["unsaved"]
    assert list(tmp_path.iterdir()) == [source]


async def test_cancelling_ends_the_worker_and_the_next_job_runs(client, tmp_path):
    hangs = "import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(600)\n"
    source = write(tmp_path / "model.py", hangs + SMALL_MODEL)
    running = asyncio.ensure_future(execute(client, "stitch.run", source))
    while not (tmp_path / "pid").is_symlink():
        assert not running.done()
        await asyncio.sleep(0.1)
    (token,) = client.progress_reports
    client.window_work_done_progress_cancel(types.WorkDoneProgressCancelParams(token=token))
    assert await running is None
    assert not os.path.exists(f"/proc/{os.readlink(tmp_path / 'pid')}")

    source.write_text("raise ValueError('oops')")
    assert "oops" in (await execute(client, "stitch.run", source))["findings"][0]["message"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("import torch\nclass A(torch.nn.Module): pass\nclass B(A): pass\nclass C: pass", "A B"),
        ("from torch.nn import Module\nclass A(Module): pass", "A"),
        (
            "from lib import X\nclass A(X):\n    def forward(self): pass\nclass B(X): pass",
            "A",
        ),
        ("import torch\nclass A(torch.autograd.Function):\n    def forward(ctx): pass", ""),
        ("class A(", ""),
    ],
)
def test_module_classes_are_found_by_syntax(text, names):
    assert [found.name for found in module_classes(text)] == names.split()
