"""From a user's own script to that script running the CUDA, with no inputs function."""

import argparse
import enum
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import SMALL_MODEL, line_with, printed, write, write_package
from stitch_agents.jobs import JobError, Target
from stitch_agents.recording.records import Site
from stitch_agents.recording.running import keep, record
from stitch_agents.recording.spelling import Speller, UnspellableError
from stitch_runtime.last_run import LastRun, fallback_cause
from stitch_server import usage
from stitch_server.cli import invoke
from stitch_server.lsp.documents import saved_text
from stitch_server.lsp.syntax.example_inputs import draft
from stitch_server.lsp.syntax.project import Project

pytest.importorskip("pytest_lsp")

from editing import descendants_with, editing, until
from stitch_server.lsp.scripts import find_scripts

INF = float("inf")


def remade(value):
    speller = Speller(Path(__file__).resolve(), __name__, lambda module: ((3,), {}))
    code, scope = speller.spell(value, "x"), {"torch": torch}
    exec("\n".join(speller.imports(code)), scope)
    return eval(code, scope)


class Kind(enum.IntEnum):
    WIDE = 1


@dataclass
class Settings:
    kind: Kind
    sizes: tuple
    norm: object = None


@pytest.mark.parametrize(
    "value",
    [
        Settings(Kind.WIDE, (3,), nn.LayerNorm),
        [None, True, -INF, 1e-5, torch.bfloat16, {"a": [1], 2: ()}, nn.functional.gelu, "gelu"],
    ],
)
def test_settings_are_kept(value):
    assert repr(remade(value)) == repr(value)


def test_objects_are_made_again():
    assert remade(nn.LayerNorm(3)).normalized_shape == (3,)
    assert remade(functools.partial(nn.LayerNorm, eps=0.5))(3).eps == 0.5
    private = argparse.Namespace(n=2, who=os.urandom(4).hex(), api_key="gelu", at=Path("/a/b"))
    assert remade({private.who: 1, "eps": 2}) == {"key 0": 1, "eps": 2}
    assert vars(remade(private)) == {"n": 2, "who": "", "api_key": "", "at": Path()}


@pytest.mark.parametrize("value", [lambda x: x, [0.5] * 1000, b"data", torch.ones(2).numpy()])
def test_what_is_no_setting_is_refused(value):
    with pytest.raises(UnspellableError, match=r"^x is"):
        remade(value)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(5).expand(2, 5),
        torch.ones(2, 5, dtype=torch.int64),
        torch.ones(1, 3, 5, dtype=torch.bool).tril(2),
        torch.full((4, 4), -INF).triu(1),
        torch.zeros(3, dtype=torch.float16),
        torch.zeros(0, 3),
    ],
)
def test_masks_and_positions_keep_their_structure(tensor):
    torch.testing.assert_close(remade(tensor), tensor, rtol=0, atol=0)


def test_other_tensors_keep_their_form_and_no_values():
    for tensor in (torch.randn(4, 9).double(), torch.rand(4, 9), torch.randint(50, (4, 9))):
        made = remade(tensor)
        assert (made.shape, made.dtype) == (tensor.shape, tensor.dtype) and not made.equal(tensor)
        assert (made.min() >= 0) == (tensor.min() >= 0)
    assert made.max() <= tensor.max()
    assert remade(torch.tensor([-100, 7] * 20)).min() >= 0
    assert remade(torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 0]])).all()


def test_scripts_and_tests_that_reach_the_class_are_offered(tmp_path):
    source, script = write_package(tmp_path)
    test = write(tmp_path / "checks/test_net.py", "from net import model")
    train = write(tmp_path / "net/train.py", "from . import model\nif __name__ == '__main__': ...")
    write(tmp_path / "other.py", "import net.config")
    assert find_scripts(source, tmp_path, [tmp_path]) == [script, test, train]


def test_a_guess_uses_the_projects_own_config(tmp_path):
    source, _ = write_package(tmp_path)
    project = Project(saved_text, [tmp_path])
    text = draft(project, (source, project.outline(source).classes["Block"]), is_main=True).text
    assert "from net.config import Config" in text and "[Config()]" in text


@pytest.mark.parametrize(
    ("text", "is_imported", "wanted"),
    [
        ("import a\nm = f(\n)\nm(1)", False, {1: "from n_cuda import swap\n", 3: "swap(m)\n"}),
        (
            "if a:\n\tm, t = f()\n\tm.x = 1\n\tm(1)",
            True,
            {2: "\tfrom n_cuda import swap\n\tswap(m)\n"},
        ),
        ("m = 1\ndef f(m):\n  pass\n  m(1)", False, {}),
        ("if a: m = f()\n\n\nm(1)", False, {}),
        ("import n_cuda\nm = f()\n\nm(1)", False, {}),
    ],
)
def test_where_the_lines_go(text, is_imported, wanted):
    site, wrapper = Site("/p/run.py", 4, "m"), Path("/p/n_cuda.py")
    edits = usage.insertions(text, site, wrapper, is_imported=is_imported)
    assert {edit.after: edit.text for edit in edits} == wanted


def test_a_run_without_a_fallback_ends_the_last_ones_note(tmp_path):
    wrapper, cuda = write(tmp_path / "m_cuda.py", ""), tmp_path / "m_cuda.cu"
    LastRun(cuda).note("x is wide")
    assert fallback_cause(cuda, wrapper) == "x is wide"
    LastRun(cuda).begin()
    assert fallback_cause(cuda, wrapper) is None


def test_a_program_that_fails_or_never_calls_the_class_is_named(tmp_path):
    target = Target(str(write(tmp_path / "model.py", SMALL_MODEL)), "Model")
    for code, words in (("pass", "never constructed"), ("exit(3)", "status 3")):
        with pytest.raises(JobError, match=words):
            record(target, [sys.executable, "-c", code], subprocess.call)
    assert invoke(["run", target.file, "--", sys.executable]) == 2


def test_copies_modes_and_other_forms_of_call(tmp_path):
    script = """
        import copy, torch
        class Scale(torch.nn.Module):
            def __init__(self, width=1):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.ones(width))
            def forward(self, x, power=1):
                return (x * self.gain) ** power
        if __name__ == "__main__":
            scale = copy.deepcopy(Scale(7)).double()
            scale(torch.randn(99, 7))
            with torch.no_grad(), torch.autocast("cpu"):
                scale(torch.randn(2, 7), power=2)
            exit(5)
        """
    target = Target(str(write(tmp_path / "all.py", script)), "Scale")
    recording, status = record(target, [sys.executable, target.file], subprocess.call)
    assert (
        "from all import Scale" in recording.text and "Scale(7).to(torch.float64)" in recording.text
    )
    assert "(torch.randn([2, 7]),), {'power': 2}" in recording.text and "99" not in recording.text
    assert (recording.training, recording.autocast) == (True, "bfloat16")
    write(tmp_path / "all_Scale_inputs.py", "# mine")
    kept, failed, partial = (note.message for note in keep(target, recording, status))
    assert ".1.bak" in kept and "status 5" in failed and "run in PyTorch" in partial


def test_the_command_records_a_script(tmp_path, monkeypatch, capfd, warm_commands):
    source, script = write_package(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert invoke(["run", "net/model.py:Encoder", "--", sys.executable, script.name]) == 0
    out = capfd.readouterr().out
    assert (
        "tokens: int64[batch, length]" in out and "from net.model_Encoder_cuda import swap" in out
    )
    kept = source.with_name("model_Encoder_inputs.py").read_text()
    assert 'Config(width=32, activation="silu", data_dir="")' in kept and kept.count("yield") == 2

    script.unlink()
    assert invoke(["verify", "net/model.py:Encoder", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["findings"] == []


@pytest.mark.slow
async def test_the_editors_offers_lead_from_a_script_to_its_cuda(tmp_path):
    source, script = write_package(tmp_path)
    heading = line_with(source, "class Block")
    async with editing(tmp_path, onSave="verify") as editor:
        editor.open(script)
        assert (await editor.execute("run", editor.open(source), "Block"))["correct"] is True
        assert editor.jobs == ["Run predict.py", "Stitch to CUDA"]
        assert "x: float32[batch, length, 32]" in editor.questions[1]
        assert "from net.layers_Block_cuda import swap\n" in editor.buffers[script]
        assert ".eval()\n    swap(encoder)\n" in editor.buffers[script]

        editor.type(script, "torch.no_grad()", "torch.enable_grad()")
        editor.save(script)
        refreshes = editor.refreshes
        printed(script)
        await until(lambda: editor.refreshes > refreshes)
        assert "last run fell back: " in (await editor.lenses(source))[heading][1]


async def test_a_script_can_fail_or_be_cancelled_and_nothing_is_written(tmp_path):
    source, script = write_package(tmp_path)
    write(script, "if __name__ == '__main__':\n    exit('pass --data')\nimport net.model")
    async with editing(tmp_path) as editor:
        await editor.execute("run", editor.open(source), "Block")
        (failure,) = await until(lambda: editor.diagnostics(source))
        assert failure.message.endswith("status 1 before it called Block. pass --data")

        write(script, "import time\nopen('began', 'w')\ntime.sleep(999)\nimport net.model")
        running = editor.execute("run", source, "Block")
        await until((tmp_path / "began").exists)
        await editor.execute("cancel")
        assert await running is None and descendants_with("cmdline", script.name) == []
    assert not [*tmp_path.rglob("*_inputs.py")]
