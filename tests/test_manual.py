"""The manual is true: its commands run, its links lead somewhere, and it lists what is public."""

import dataclasses
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import typer

import stitch_runtime
from helpers import ROOT, SMALL_MODEL, write
from scripted import ScriptedServer, plan
from stitch_agents.jobs import Finding, Result, Settings, Timing
from stitch_runtime import support
from stitch_runtime.importing import import_file
from stitch_server import cli

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
MANUAL = "\n".join(path.read_text() for path in PAGES.values())


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words[1:] for line in lines if (words := shlex.split(line, True))[:1] == ["stitch"]]


def all_commands(command):
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from all_commands(inner)


def flags_of(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("--")}


@pytest.mark.parametrize("page", PAGES)
def test_its_commands_and_flags_exist(page):
    for words in commands(page):
        command = typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        own = words[: words.index("--")] if "--" in words else words
        assert {word.partition("=")[0] for word in own if word[:2] == "--"} <= flags_of(command)


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`(?!\])", "", PAGES[page].read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def test_all_that_is_public_is_listed():
    root = typer.main.get_command(cli.app)
    names = {f"stitch {name}" for name in root.commands}
    names |= {flag for command in all_commands(root) for flag in flags_of(command)}
    names |= {f"`{f.name}`" for kind in (Result, Timing) for f in dataclasses.fields(kind)}
    names |= {f'"{field.name}"' for field in dataclasses.fields(Finding)}
    names |= {field.name.replace("_", "-") for field in dataclasses.fields(Settings)}
    names |= {f"`{name}" for name in stitch_runtime.__all__}
    names |= set(
        re.findall(r"STITCH_API .*?(stitch_\w+)\(", (support.SOURCE / "abi.h").read_text())
    )
    assert sorted(name for name in names if name not in MANUAL) == []
    readme = PAGES["README.md"].read_text()
    assert [page for page in PAGES if f"(docs/{page})" not in readme] == ["README.md"]


def test_the_readmes_cuda_is_what_the_compiler_writes():
    (excerpt,) = blocks("README.md", "cpp")
    written = (ROOT / "tests/compiler/snapshots/gated_mlp_cuda.cu").read_text()
    for part in re.split(r"(?m)^ *\.\.\.\n", excerpt):
        assert part.strip() in written


def test_the_tutorials_edits_fit_what_the_compiler_writes():
    written = (ROOT / "tests/compiler/snapshots/gated_mlp_cuda.cu").read_text()
    removed = re.findall(r"(?m)^-(.*)", "".join(blocks("tutorial.md", "diff")))
    assert [written.count(line) for line in removed] == [1, 1]


def test_the_map_matches_the_tree():
    page, packages = PAGES["architecture.md"].read_text(), [*ROOT.glob("*/stitch_*/")]
    tree = [path for folder in (*packages, ROOT / "tests") for path in folder.rglob("*")]
    paths = [f"{path}{'/' * path.is_dir()}" for path in (*tree, *packages, *ROOT.iterdir())]
    named = re.findall(r"`([\w/-]+(?:/|\.py))`", page)
    assert [name for name in named if not any(p.endswith(f"/{name}") for p in paths)] == []
    inner = (path.parent.name for package in packages for path in package.glob("*/__init__.py"))
    assert [name for name in inner if f"{name}/`" not in page] == []


def test_the_tables_of_speed_are_those_of_the_results_file():
    page = PAGES["performance.md"].read_text()
    tables = import_file(ROOT / "benchmarks/tables.py")
    assert "<!-- rows" in page and tables.with_tables(page) == page


NETWORK = """
import torch
from torch import nn


class Block(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.ModuleDict({"h": nn.Sequential(Block(), Block())})

    def forward(self, tokens):
        return self.transformer.h(tokens / 500)


def get_inputs():
    return [torch.randint(1000, (8, 16))]
"""


@pytest.fixture
def reader(moved, monkeypatch, warm_commands):
    """The folder of someone who follows the manual, with the files that its commands name."""
    folder = moved.parent
    write(folder / "gpt.py", NETWORK)
    write(folder / "nets/encoder.py", NETWORK)
    write(folder / "nets/layers.py", NETWORK)
    script = "import torch\nfrom nets.layers import Block\nBlock().eval()(torch.randn(4, 8))"
    write(folder / "predict.py", script)
    maker = next(text for text in blocks("projects.md", "python") if "make_encoder" in text)
    write(folder / "examples.py", f"import torch\nfrom nets.encoder import Encoder\n{maker}")
    shutil.copy(ROOT / "examples/gated_mlp.py", folder)
    write(folder / "mine.py", SMALL_MODEL)
    trained = "from model import *\ndef trained():\n    return Model(), get_inputs()"
    write(folder / "checkpoint.py", trained)
    write(folder / "generate.py", "import torch\nprint(torch.ones(64, 64) @ torch.ones(64))")
    write(folder / "docs/gpu/banks.md", "# Bank conflicts\nPad each row by one.")
    shutil.copy(ROOT / "tests/profiles/captures/gated_mlp.sqlite", folder / "run.sqlite")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("STITCH_DATA_DIR", str(folder / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    vectors = [lambda request: [[1.0, 0.0]] * len(request["input"])] * 9
    with ScriptedServer(planner=[plan()] * 9, embeddings=vectors) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield folder


ELSEWHERE = {"performance.md": "KernelBench's files", "training.md": "tests/training/"}
"""Pages whose commands need more than this folder."""


@pytest.mark.skipif(torch.cuda.is_available(), reason="these are for a machine with no GPU")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page not in ELSEWHERE]
)
def test_its_commands_run(reader, page, capsys):
    for words in commands(page):
        if "my_cuda.py" in words:
            shutil.copy("model_cuda.py", "my_cuda.py")
        if words[0] == "build":  # test_shipping.py builds for a GPU, which takes a minute here
            words = [re.sub(r"^sm_\d+$", "host", word) for word in words]
        status, said = cli.invoke(words), capsys.readouterr()
        if "--save" in words:
            assert status == 3 and "needs-gpu" in said.out + said.err
        else:
            assert status == 0, (words, said)
