"""Stitching and stitched pairs, over the protocol."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from lsprotocol import types

from helpers import ROOT, SMALL_MODEL, edit, line_with, write
from stitch_agents.jobs import Run, Serving

pytest.importorskip("pytest_lsp")

from editing import PASSED, editing, until
from scripted import ScriptedServer, Stall
from stitch_server.lsp.jobs import make_job
from stitch_server.lsp.units import read_manifest


def lines(diagnostics):
    return [each.range.start.line + 1 for each in diagnostics]


async def test_the_life_of_a_pair(tmp_path):
    marks = "open('imported', 'w').close(); print('noise')\n"
    source, cuda = write(tmp_path / "model.py", marks + SMALL_MODEL), tmp_path / "model_cuda.cu"
    heading, work = line_with(source, "class Model"), line_with(source, "self.norm(y)")
    async with editing(tmp_path, onSave="verify") as editor:
        editor.open(source)
        assert await editor.lenses(source) == {heading: ["Stitch to CUDA", "Profile"]}
        assert await editor.actions(source, line_with(source, "def get_inputs")) == {}
        actions = await editor.actions(source, work)
        assert [*actions] == ["Stitch to CUDA"] and not (tmp_path / "imported").exists()

        assert (await editor.invoke(actions["Stitch to CUDA"]))["correct"] is True
        assert [shown.uri for shown in editor.client.shown_documents] == [cuda.as_uri()]
        (reports,) = editor.client.progress_reports.values()
        assert "Planning" in [getattr(report, "message", None) for report in reports]
        editor.open(cuda)
        await editor.rest()
        state, *offers = (await editor.lenses(cuda))[1]
        assert state.startswith(PASSED) and offers == ["Stitch again", "Verify", "Profile"]
        assert editor.jobs == ["Stitch to CUDA"]
        said = "x: float32[batch, 16]. To use it: from model_cuda import swap; swap(model)"
        assert editor.client.messages[-1].message.endswith(said)
        step = line_with(cuda, 'step("norm"')
        assert await editor.definitions(source, work) == [(cuda.as_uri(), step)]
        for line in (step, line_with(cuda, "__global__ void layer_norm")):
            assert await editor.definitions(cuda, line) == [(source.as_uri(), work)]

        editor.type(cuda, "* 2.0f", "* 3.0f")
        await editor.state("unsaved edits in model_cuda.cu")
        editor.save(cuda)
        (wrong,) = await until(lambda: editor.diagnostics(cuda, "wrong-result"))
        assert lines([wrong]) == [step] and lines(editor.diagnostics(source)) == [work]
        kernel = line_with(cuda, "__global__ void layer_norm")
        assert lines(editor.diagnostics(cuda, "step-diverges")) == [step, kernel]
        assert wrong.related_information[0].location.range.start.line == work - 1

        editor.type(cuda, "* 3.0f", "* (1.0f + 1.0f)")
        await until(lambda: not editor.diagnostics(cuda))
        editor.save(cuda)
        await editor.state(PASSED)
        assert editor.diagnostics(source) == []

        edit(source, "* 2", "* 4")  # from outside the editor
        editor.reload(source)
        (stale,) = await until(lambda: editor.diagnostics(source))
        assert (stale.code, lines([stale])) == ("stale-pair", [heading])
        assert f"model.py:{work}" in stale.message and editor.diagnostics(cuda) == []
        await editor.state("out of date")
        again, mine = (await editor.actions(source, heading))["Stitch again"], cuda.read_text()
        editor.agrees = False
        assert (await editor.invoke(again))["findings"][0]["code"] == "hand-edited"
        assert "hand edits" in editor.questions[0] and cuda.read_text() == mine
        assert "(1.0f + 1.0f)" in editor.questions[0] and "--" not in editor.questions[0]
        assert editor.client.shown_documents[-1].uri.endswith("model_cuda.cu.diff")
        editor.agrees = True
        assert (await editor.invoke(again))["correct"] is True
        assert (
            "* 4.0f" in cuda.read_text() and (tmp_path / "model_cuda.cu.1.bak").read_text() == mine
        )
        assert editor.diagnostics(source) == []


async def test_a_module_without_example_inputs_is_given_some(tmp_path):
    text = SMALL_MODEL.partition("def get_inputs")[0].replace("(self):", "(self, width):")
    text = text.replace("Linear(16", "Linear(int(width / 2)").replace("Model", "Net")
    source = write(tmp_path / "net.py", text)
    async with editing(tmp_path, onSave="verify") as editor:
        editor.open(source)
        assert (await editor.execute("run", source, "Net"))["findings"][0]["code"] == "unsaved"
        assert "Add get_inputs()" in editor.questions[0] and editor.diagnostics(source, "unsaved")
        editor.save(source)

        # The width of that layer cannot be seen without running it, so the guess is wrong.
        await until(lambda: editor.diagnostics(source, "cannot-capture"))
        await editor.state("goes on when you save")
        editor.type(source, "randn(8, 64)", "randn(8, 32)")
        editor.save(source)
        await editor.state(PASSED)
        assert (tmp_path / "net_Net_cuda.cu").is_file() and len(editor.questions) == 1


@pytest.fixture
def stored(tmp_path):
    """A pair from an earlier session."""
    shutil.copytree(ROOT / "tests/agents/format_1", tmp_path, dirs_exist_ok=True)
    return tmp_path / "model.py", tmp_path / "model_cuda.cu"


@pytest.mark.parametrize(("encoding", "extra"), [("utf-8", 4), ("utf-16", 1), ("utf-32", 0)])
async def test_positions_are_in_the_clients_units(stored, tmp_path, encoding, extra):
    source, cuda = stored
    code = source.read_text().split("\n")[line_with(source, "return") - 1]
    text = source.read_text().replace(code, f"{code}  # é😀")
    source.write_bytes(
        f"\ufeff# a form feed \f is no new line\n{text}".replace("\n", "\r\n").encode()
    )
    async with editing(tmp_path, encoding) as editor:
        editor.open(source)
        ((_, step), *_) = await editor.definitions(source, line := line_with(source, "é"))
        (place,) = await editor.locations(cuda, step)
        assert lines([place]) == [line]
        assert place.range.end.character == len(f"{code}  # é😀") + extra


async def test_a_step_is_found_after_its_line_has_moved(stored, tmp_path):
    source, cuda = stored
    line = line_with(source, "return")
    async with editing(tmp_path) as editor:
        editor.open(source)
        (place, *_) = before = await editor.definitions(source, line)
        editor.type(source, "class ", "# One.\n# Two.\nclass ")
        assert await editor.definitions(source, line + 2) == before
        assert (source.as_uri(), line + 2) in await editor.definitions(cuda, place[1])


async def test_stitching_never_writes_under_an_edit(stored, tmp_path):
    source, cuda = stored
    waits = "import os, time\nopen('began', 'w')\nwhile os.path.exists('wait'): time.sleep(0.05)\n"
    source.write_text(waits + source.read_text())
    before, _ = cuda.read_text(), write(tmp_path / "wait", "")
    async with editing(tmp_path, onSave="off") as editor:
        editor.open(cuda)
        editor.type(cuda, "// ", "// Mine. ")
        assert (await editor.execute("run", source, "Model"))["findings"][0]["code"] == "unsaved"
        assert editor.jobs == [] and editor.diagnostics(cuda, "unsaved")

        editor.reload(cuda)
        running = editor.execute("run", source, "Model")
        await until((tmp_path / "began").exists)
        editor.type(cuda, "// ", "// Mine. ")
        assert await running is None and cuda.read_text() == before
        assert "you are editing model_cuda.cu" in editor.client.messages[-1].message

        editor.reload(cuda)
        (tmp_path / "began").unlink()
        running = editor.execute("run", source, "Model")
        await until((tmp_path / "began").exists)
        cuda.write_text(f"// From elsewhere.\n{before}")
        (tmp_path / "wait").unlink()
        assert (await running)["findings"][0]["code"] == "changed-meanwhile"
        assert cuda.read_text() == f"// From elsewhere.\n{before}"


async def test_any_other_cuda_file_is_compiled_when_it_or_its_header_is_saved(tmp_path):
    header = write(tmp_path / "gain.cuh", "constexpr float gain = 2;\n")
    source = write(
        tmp_path / "k.cu", '#include "gain.cuh"\n__global__ void k(float* x) { *x = 1; }'
    )
    async with editing(tmp_path) as editor:
        editor.type(editor.open(source), "= 1", "= gian")
        editor.save(source)
        (error,) = await until(lambda: editor.diagnostics(source))
        assert lines([error]) == [2] and error.severity == types.DiagnosticSeverity.Error
        edit(header, "gain", "gian")
        await editor.state("builds")
        assert editor.diagnostics(source) == []


async def test_bad_requests_and_settings_are_named(tmp_path):
    source = write(tmp_path / "plain.py", "x = 1\n")
    settings = write(tmp_path / "pyproject.toml", '[[tool.stitch.pairs]]\nreferense = "a.py:f"\n')
    damaged = write(tmp_path / "old_cuda.py", 'RECORD = {"format": 1, "cuda": "old_cuda.cu"}')
    async with editing(tmp_path, onSave="always") as editor:
        assert "damaged" in (await until(lambda: editor.diagnostics(damaged)))[0].message
        assert "stitch.onSave should be 'off', 'build'" in editor.client.messages[0].message
        (problem,) = await until(lambda: editor.diagnostics(settings))
        assert "Did you mean 'reference'" in problem.message and lines([problem]) == [2]
        assert (await editor.execute("run", source))["findings"][0]["code"] == "no-module"
        with pytest.raises(Exception, match="take a file URI"):
            await editor.execute("run")


async def test_a_chosen_model_follows_the_built_in_result_and_can_take_one_kernel(tmp_path):
    source, cuda = write(tmp_path / "model.py", SMALL_MODEL), tmp_path / "model_cuda.cu"
    with ScriptedServer(planner=[Stall]) as model:
        async with editing(tmp_path, environment=model.environment, onSave="verify") as editor:
            assert (await editor.execute("run", editor.open(source)))["correct"] is True
            await until(lambda: model.requests["planner"])
            await editor.state("; optimizing")
            editor.type(editor.open(cuda), "// ", "// Mine. ")
            await editor.rest()
            assert "Optimizing Model stopped" in editor.client.messages[-1].message

            editor.reload(cuda)
            assert await editor.actions(cuda, 1) == {}
            actions = await editor.actions(cuda, line_with(cuda, "* 2.0f"))
            outcome = await editor.invoke(actions["Optimize this kernel"])
            assert (outcome["correct"], outcome["stopped"]) == (True, "endpoint")
            assert editor.jobs[-1].startswith("Optimize layer_norm")
            assert "401" in editor.client.messages[-1].message
            await editor.state(PASSED)


async def test_a_workspace_cannot_choose_a_model(stored, tmp_path):
    async with editing(tmp_path, model="scripted", baseUrl="http://127.0.0.1:1/v1") as editor:
        assert (await editor.execute("optimize", stored[1]))["findings"][0]["code"] == "no-model"


PARTS = """
import torch
from torch import nn


class Gate(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class Spare(nn.Module):
    def forward(self, x):
        return x + 1


class Model(nn.Module):
    def __init__(self, spare=False):
        super().__init__()
        self.gate = Spare() if spare else Gate()

    def forward(self, x):
        return self.gate(x[:, :24])


def get_inputs():
    return [torch.randn(4, 32)]
"""


async def test_a_part_takes_its_inputs_from_its_parent_if_that_calls_it(tmp_path):
    source, cuda = write(tmp_path / "net.py", PARTS), tmp_path / "net_Gate_cuda.cu"
    async with editing(tmp_path, onSave="verify") as editor:
        result = await editor.execute("run", editor.open(source), line_with(source, "sigmoid") - 1)
        assert result["correct"] is True and "{batch, 24}" in cuda.read_text()
        assert editor.questions == []
        edit(cuda, "* sigmoid(", "+ sigmoid(")
        await until(lambda: editor.diagnostics(cuda, "wrong-result"))

        editor.configure(onSave="off")
        await editor.execute("run", source, "Spare")
        assert "Add get_inputs_for_Spare()" in editor.questions[0]
        editor.save(source)
        await until(lambda: any("Spare: " + PASSED in m.message for m in editor.client.messages))
        assert editor.diagnostics(source, "stale-pair") == []


def test_stitching_again_keeps_what_the_pair_was_stitched_for(stored, tmp_path):
    ((unit,), _) = read_manifest(stored[1].with_suffix(".py"))
    arguments = {"x": {"tensor": "x", "shape": ["batch", "length", 8]}}
    served = {"training": True, "autocast": ("cuda", "float16")}
    unit = replace(unit, record=replace(unit.record, served=served, arguments=arguments))
    window = SimpleNamespace(roots=list, workspace_of=lambda _: tmp_path)
    job = make_job(window, Run(), unit)
    assert job.serving == Serving(training=True, autocast="float16")
    assert job.settings.dynamic == ["x:1"]
