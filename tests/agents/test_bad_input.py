"""Bad input gets status 2 and one finding, which names the cause and is on its line."""

import json
import os

import pytest

from helpers import SMALL_MODEL, codes, edit, job, line_with, write
from stitch_agents.jobs import Settings, Status, targets
from stitch_compiler.frontends import tracer
from stitch_server import cli

TOP, FORWARD, INPUTS = "import torch", "y = torch", "def get_inputs"


def on_import(line):
    return INPUTS, f"{line}\n{INPUTS}"


def in_forward(line):
    return FORWARD, f"{line}\n        {FORWARD}"


BAD = {
    "syntax error": (("def get_inputs():", "def get_inputs(:"), "SyntaxError", INPUTS),
    "mixed tabs": (("        self.norm =", "\tself.norm ="), "TabError", "self.norm ="),
    "missing import": (("import torch\n", "import torch, absent\n"), "No module named", "absent"),
    "exits": (on_import("raise SystemExit(3)"), "SystemExit", "SystemExit"),
    "exits in forward": (in_forward("exit(1)"), "SystemExit", "exit(1)"),
    "interrupts": (on_import("raise KeyboardInterrupt"), "KeyboardInterrupt", "raise"),
    "dies": (on_import("import os; os._exit(0)"), "exited with status 0", "_exit"),
    "crashes": (on_import("import ctypes; ctypes.string_at(0)"), "SIGSEGV", "ctypes"),
    "asks": (on_import("input()"), "EOFError", "input()"),
    "hangs": (on_import("while True: pass"), "time limit of 2.5 s", "while"),
    "no module": (("Model(nn.Module)", "Model"), "no subclass of torch.nn.Module", TOP),
    "several": (("class Model", "class A(nn.Module): pass\nclass B"), "classes (A, B)", TOP),
    "no forward": (("def forward", "def forwards"), '"forward"', "class Model"),
    "constructor": (("(self):", "(self, width):"), "get_init_inputs() must", "def __init__"),
    "lazy": (("Linear(16, ", "LazyLinear("), "fc is lazy", "def forward"),
    "no inputs": (("get_inputs", "other"), "no example inputs", "class Model"),
    "inputs not returned": (("return [", "["), "must return a list", INPUTS),
    "wrong inputs": (("rand(4, 16)", "rand(4, 17)"), "17", "self.fc(x)"),
    "wrong type": (("rand(4, 16)", "rand(4, 16).double()"), "Double", "self.fc(x)"),
    "too many inputs": (("rand(4, 16)", "rand(4, 16), 1"), "do not fit", "def forward"),
    "empty inputs": (("rand(4, 16)", "rand(0, 16)"), "empty", INPUTS),
    "meta inputs": (("rand(4, 16)", "rand(4, 16).to('meta')"), "meta device", INPUTS),
    "returns an object": (("return torch", "return self  #"), "type model.Model", "def forward"),
    "branch": (in_forward("if x.sum() > 0: x = -x"), "tensor's values", "x.sum()"),
    "item": (("* 2", "* x.max().item()"), "Python number", "item()"),
}


@pytest.mark.parametrize("kind", BAD)
def test_one_finding_on_its_line(pool, tmp_path, kind):
    change, words, line = BAD[kind]
    source = write(tmp_path / "é" / "model.py", SMALL_MODEL.replace(*change))
    result = job(pool, "run", source, settings=Settings(timeout=0.5 if kind == "hangs" else 120))
    (finding,) = result.findings
    assert result.status == Status.BAD_INPUT and words in finding.message
    assert "most recent call" not in finding.message
    assert (finding.file, finding.line) == (str(source), line_with(source, line))
    assert result.files is None and list(source.parent.glob("*.*")) == [source]


def test_an_input_that_fails_late_leaves_the_last_good_pair(pool, moved):
    before = {path: path.read_bytes() for path in moved.parent.glob("model_cuda.*")}
    edit(moved, "rand(4, 16)", "rand(4, 16).double()")
    assert job(pool, "run", moved).status == Status.BAD_INPUT
    assert {path: path.read_bytes() for path in before} == before


def test_a_folder_that_cannot_be_written_is_named(pool, tmp_path):
    source = write(tmp_path / "model.py", SMALL_MODEL)
    assert codes(job(pool, "run", source, out=str(source / "inside"))) == ["cannot-write"]


def test_utf_16_is_named(pool, tmp_path):
    (source := tmp_path / "model.py").write_text(SMALL_MODEL, "utf-16")
    assert "save it as UTF-8" in job(pool, "run", source).findings[0].message


def test_a_graph_is_refused_as_soon_as_it_passes_the_limit(pool, tmp_path):
    lower = f"import {tracer.__name__} as tracer; tracer.MAX_NODES = 50\n"
    long = SMALL_MODEL.replace(*in_forward("for _ in range(10_000): x = x + 1"))
    result = job(pool, "run", write(tmp_path / "model.py", lower + long))
    assert result.status == Status.BAD_INPUT and "more than 50" in result.findings[0].message


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        (
            "model.py",
            lambda path: path.write_bytes(bytes(targets.MAX_SOURCE_BYTES + 1)),
            "may have",
        ),
        ("model.pt", lambda path: path.touch(), "is a saved model"),
        ("model.ipynb", lambda path: path.touch(), "is a notebook"),
        ("model.py", lambda path: path.symlink_to("gone.py"), "link to a file that does not"),
        ("model.py", lambda path: path.symlink_to(path), "cannot be read"),
        ("m" * 300, lambda path: None, "too long"),
    ],
    ids=["large", "checkpoint", "notebook", "broken link", "link to itself", "long name"],
)
def test_what_is_no_source_is_refused_before_any_worker_starts(
    tmp_path, capsys, monkeypatch, name, make, words
):
    monkeypatch.delattr("stitch_server.commands.common.Pool")
    make(tmp_path / name)
    assert cli.invoke(["run", str(tmp_path / name), "--json"]) == 2
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert words in finding["message"]
    assert finding["code"] == ("bad-module" if os.path.isfile(tmp_path / name) else "no-such-file")


def test_a_fault_of_stitchs_own_is_a_finding_too(monkeypatch, capsys):
    monkeypatch.setattr(cli, "examine", lambda: 1 / 0)
    assert cli.invoke(["doctor", "--json"]) == 3
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding["code"] == "internal-error" and "ZeroDivisionError" in finding["message"]
