"""What the editor says, and what it does not: one short message, in its own terms."""

import json
import shutil
import subprocess
import sys

import pytest
from lsprotocol import types

from helpers import ROOT, edit, line_with
from stitch_agents.jobs import Finding, Result, Status, Target
from stitch_server import wording

pytest.importorskip("pytest_lsp")

from editing import editing, until
from stitch_server.lsp.board import Board, Report
from stitch_server.lsp.units import Unit


@pytest.fixture
def recorded(tmp_path):
    shutil.copytree(ROOT / "tests/profiles/captures", tmp_path, dirs_exist_ok=True)
    return tmp_path / "gated_mlp.py", tmp_path / "gated_mlp_cuda.cu"


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("It is wrong. Repeat it with --seed 12.", "It is wrong."),
        ("Add it. Or pass --inputs FILE:FUNCTION, a function that returns (a, b).", "Add it."),
        ("Fuse them (`stitch run` does).", "Fuse them (Stitch to CUDA does)."),
        ("These can be stitched, with --submodule: h.*.", "These can be stitched: h.*."),
        ("It cannot run, because of x. STITCH_STRICT is set.", "It cannot run, because of x."),
        ("expected an lvalue for --i", "expected an lvalue for --i"),
    ],
)
def test_the_editor_names_no_flag(said, shown):
    assert wording.for_editor(said) == shown


def test_a_draft_that_failed_is_not_remembered_as_the_modules_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    unit = Unit(Target(str(tmp_path / "m.py"), "M"), Target(str(tmp_path / "m_cuda.py"), "M"))
    wrong = (Finding("wrong-result", "error", "Wrong."),)

    def after_a_restart(result):
        Board(None).post(Report(unit, result, {}))
        (board := Board(None)).recall([unit])
        return [report.result for report in board.reports]

    assert after_a_restart(Result(Status.WRONG, wrong, files={"draft_cuda": "m.failed"})) == []
    assert after_a_restart(failure := Result(Status.WRONG, wrong)) == [failure]
    assert after_a_restart(Result(Status.UNDECIDED)) == [failure]
    assert after_a_restart(Result(Status.CORRECT)) == []


async def test_a_failure_outlives_the_window_and_a_renamed_class_has_one_lens(tmp_path):
    shutil.copytree(ROOT / "tests/agents/format_1", tmp_path, dirs_exist_ok=True)
    source, cuda = tmp_path / "model.py", tmp_path / "model_cuda.cu"
    edit(source, "return ", "x = x * 2\n        return ")
    async with editing(tmp_path, onSave="off") as editor:
        editor.open(source)
        await editor.state("not checked since model.py changed")
        assert editor.diagnostics(source) == []
        await editor.execute("verify", source)
        assert editor.client.messages[-1].type == types.MessageType.Warning
    async with editing(tmp_path, onSave="off") as editor:
        editor.open(source), editor.open(cuda)
        await editor.state("out of date")
        assert [each.code for each in editor.diagnostics(source)] == ["stale-pair"]
        assert editor.diagnostics(cuda) == [] and editor.jobs == []

        editor.type(source, "class Model", "class Renamed")
        assert [*await editor.lenses(source)] == [line_with(source, "class Model")]


async def test_a_draft_that_did_not_pass_is_opened_and_replaces_nothing(moved):
    cuda, draft = moved.with_name("model_cuda.cu"), moved.with_name("model_cuda.cu.failed")
    edit(moved, "torch.tanh(self.norm(y)) * 2", "y.clamp(0, 0)")
    before = cuda.read_text()
    async with editing(moved.parent, onSave="off") as editor:
        await editor.execute("run", editor.open(moved))
        await editor.state("not stitched: the draft did not pass")
        assert editor.client.shown_documents[-1].uri == draft.as_uri()
        assert draft.name in editor.client.messages[-1].message
        assert editor.diagnostics(moved) and not editor.diagnostics(cuda)
        assert cuda.read_text() == before


async def test_a_basic_client_and_a_capture_of_older_text(recorded, tmp_path):
    source, cuda = recorded
    edit(source, "class Model", "# Moved.\nclass Model")
    async with editing(tmp_path, is_basic=True, onSave="off") as editor:
        editor.open(source), editor.open(cuda)
        await editor.execute("profile", source, "Model", "gated_mlp.sqlite")
        assert "No times are shown" in editor.client.messages[-1].message
        assert await editor.hints(source) == {} and editor.diagnostics(source) == []

        first = (await until(lambda: editor.diagnostics(cuda)))[0].message.split("\n")[0]
        assert first.startswith("Step gate, 17.3 µs") and "share an operand." in first
        assert "sm80" not in first
        hover = await editor.hover(cuda, line_with(cuda, 'step("gate"'))
        assert "sm80_xmma" in hover and not {"`", "*"} & {*hover}
        params = types.CodeActionParams(
            types.TextDocumentIdentifier(source.as_uri()),
            types.Range(*[types.Position(line_with(source, "class Model"), 0)] * 2),
            types.CodeActionContext([]),
        )
        (offer,) = await editor.client.text_document_code_action_async(params)
        assert isinstance(offer, types.Command)

        bare = tmp_path / "bare.py"
        bare.write_text(source.read_text().partition("def get_")[0])
        result = await editor.execute("run", editor.open(bare), "Model")
        assert result["findings"][0]["code"] == "no-inputs" and editor.questions == []


async def test_a_question_that_nobody_answers_is_shown_as_waiting(recorded, tmp_path):
    bare = tmp_path / "bare.py"
    bare.write_text(recorded[0].read_text().partition("def get_")[0])
    async with editing(tmp_path) as editor:
        editor.agrees = None
        running = editor.execute("run", editor.open(bare), "Model")
        await editor.state("waiting for your answer")
        await until(lambda: editor.questions)
        assert "def get_init_inputs():" in editor.questions[0]
        await editor.execute("cancel")
        assert await running is None
        editor.agrees = True  # a late answer
        await editor.rest()
        assert "get_inputs" not in editor.buffers[bare]


def test_a_cancellation_that_crosses_its_reply_is_not_logged():
    """VS Code shows whatever the server writes to stderr as an error."""
    messages = [
        {"id": 1, "method": "initialize", "params": {"capabilities": {}}},
        {"method": "$/cancelRequest", "params": {"id": 73}},
    ]
    bodies = (json.dumps({"jsonrpc": "2.0"} | message) for message in messages)
    sent = "".join(f"Content-Length: {len(body)}\r\n\r\n{body}" for body in bodies).encode()
    command = [sys.executable, "-m", "stitch_server", "serve"]
    ran = subprocess.run(command, input=sent, capture_output=True, timeout=120)
    assert b'"capabilities"' in ran.stdout and ran.stderr == b""
