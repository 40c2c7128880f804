"""`stitch profile`, as a user runs it."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from html.parser import HTMLParser

import pytest
import torch

from helpers import ROOT, SMALL_MODEL, codes, edit, job, line_with, write
from stitch_agents.jobs import Result, Status, parse
from stitch_agents.jobs.nvidia_tools import find_tool
from stitch_profiles import marks
from stitch_server.cli import invoke

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would measure it")
HOSTILE = "<script>alert(1)</script>\"'><img src=x>[bold red]\x1b[2J"


@pytest.fixture
def here(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/profiles/captures", tmp_path / "work")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def stitch_profile(capfd):
    def run(*arguments):
        status = invoke(["profile", "--json", *map(str, arguments)])
        result = parse(Result, json.loads(capfd.readouterr().out))
        assert result.status == status
        return result, result.profile

    return run


def placed(result):
    return {
        (each.code, each.file and each.file.rpartition("/")[2], each.line)
        for each in result.findings
    }


def test_the_table_ranks_lines_and_keeps_faults_below_the_cut(here, capfd):
    assert invoke(["profile", "planted.py", "--from", "planted.sqlite", "--top", "1"]) == 0
    text = capfd.readouterr().out
    assert "Nsight Systems" in text
    assert text.index("self.wide(c)") < text.index(".item()")
    assert f"planted.cu:{line_with(here / 'planted.cu', 'planted: uncoalesced')} " in text
    assert "self.head(" not in text


def test_the_page_stands_alone_and_names_stay_text(here, capfd):
    with closing(sqlite3.connect(here / "gated_mlp.sqlite")) as connection, connection:
        hostile = marks.spell("module", HOSTILE)
        connection.execute(
            "UPDATE NVTX_EVENTS SET text = ? WHERE text = 'stitch:module up'", [hostile]
        )
        connection.execute("UPDATE StringIds SET value = ? WHERE value LIKE 'silu_mul%'", [HOSTILE])
    edit(here / "gated_mlp.py", "* self.gain", "* self.gain  # </td><script>alert(2)</script>")
    arguments = ["gated_mlp.py", "--from", "gated_mlp.sqlite", "--top", "99", "--html", "p.html"]
    assert invoke(["profile", *arguments]) == 0
    shown = capfd.readouterr().out
    assert "[bold red]" in shown and "\x1b" not in shown

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((here / "p.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "img", "link", "iframe"}
    assert all(f"<script>alert({n})</script>" in "".join(texts) for n in (1, 2))
    ids = {f"#{attributes['id']}" for _, attributes in tags if "id" in attributes}
    assert {attributes["href"] for _, attributes in tags if "href" in attributes} <= ids
    kinds = [attributes.get("class") for tag, attributes in tags if tag in ("svg", "table")]
    assert [kinds.count(kind) for kind in ("track", "plot", "source")] == [2, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([], "usage"),
        (["planted.py", "--", "python"], "usage"),
        (["--", "no-such-program"], "usage"),
        (["planted.py", "--html", "planted.py"], "usage"),
        (["--from", "planted.sqlite", "--save", "planted.sqlite"], "usage"),
        (["--from", "planted.sqlite", "--html", "missing/p.html"], "cannot-write"),
        (["absent.py", "--from", "planted.sqlite"], "no-such-file"),
        (["planted.py", "--from", "absent.sqlite"], "bad-capture"),
        (["planted.py", "--from", "."], "bad-capture"),
    ],
)
def test_bad_usage(here, stitch_profile, arguments, code):
    result, _ = stitch_profile(*arguments)
    assert (result.status, codes(result)) == (Status.BAD_INPUT, [code])


def test_a_job_reads_a_capture_without_running_the_module(here, pool):
    edit(here / "planted.py", "import ctypes", "raise SystemExit")
    result = job(pool, "profile", here / "planted.py", capture=str(here / "planted.sqlite"))
    assert ("host-sync", "planted.py", line_with(here / "planted.py", ".item()")) in placed(result)


@without_gpu
@pytest.mark.parametrize("needs_values", [False, True])
def test_without_a_gpu_lines_get_estimates(tmp_path, pool, needs_values):
    path = write(tmp_path / "model.py", SMALL_MODEL)
    if needs_values:  # which no capture can follow
        edit(path, "* 2", "* 2 if y.sum().item() > 0 else y")
    result = job(pool, "profile", path)
    profile = result.profile
    work = {(h.place.line, h.module): h.work for h in profile.runs[0].hotspots}
    assert (profile.tool, work[line_with(path, "self.fc(x)"), "fc"].flops) == (
        "estimate",
        2 * 4 * 16 * 64,
    )
    assert all("estimate" in finding.message for finding in result.findings)


@without_gpu
def test_a_failing_module_is_blamed_on_its_line(tmp_path, pool):
    path = write(tmp_path / "model.py", SMALL_MODEL.replace("rand(4, 16)", "rand(4, 5)"))
    result = job(pool, "profile", path)
    assert placed(result) == {("bad-module", "model.py", line_with(path, "self.fc(x)"))}


@without_gpu
def test_without_a_gpu_a_program_gets_estimates_and_keeps_its_arguments(tmp_path, stitch_profile):
    path = write(
        tmp_path / "loop.py",
        """
        import sys
        import torch

        x = torch.rand(8, 8)
        for _ in range(int(sys.argv[2])):
            x = x @ x
        print("done")
        sys.exit(7)
        """,
    )
    result, profile = stitch_profile("--", sys.executable, path, "--turns", 3)
    top = profile.run("program").hotspots[0]
    assert (top.place.line, top.work.flops) == (line_with(path, "x @ x"), 3 * 2 * 8**3)
    assert result.status == Status.BAD_INPUT and "status 7" in result.findings[0].message


@pytest.mark.gpu
def test_planted_faults_on_a_gpu(here, stitch_profile):
    if not find_tool("ncu"):
        pytest.skip("needs Nsight Compute")
    # The file stays as it was recorded, since its capture holds a hash of it.
    edit(here / "planted.py", "stitch_runtime.binding", "stitch_runtime.generated")
    result, profile = stitch_profile("planted.py", "--kernels", 5, "--save", "new.sqlite")
    for code, file, text in (
        ("hotspot", "planted.py", "planted: slow"),
        ("host-sync", "planted.py", "planted: sync"),
        ("uncoalesced", "planted.cu", "planted: uncoalesced"),
    ):
        assert (code, file, line_with(here / file, text)) in placed(result), profile.notes
    assert stitch_profile("planted.py", "--from", "new.sqlite")[1].runs == profile.runs


@pytest.mark.gpu
def test_a_pair_on_a_gpu_through_cupti(tmp_path, pool):
    path = write(tmp_path / "model.py", SMALL_MODEL)
    assert job(pool, "run", path).correct
    result = job(pool, "profile", path, tool="cupti", kernels=0)
    profile = result.profile
    assert (profile.tool, [run.label for run in profile.runs]) == (
        "cupti",
        ["original", "stitched"],
    )
    assert all(run.attributed > 0.95 for run in profile.runs)
    assert all(each.cuda for each in profile.run("stitched").hotspots if each.kind == "kernel")


@pytest.mark.gpu
def test_a_program_on_a_gpu(here, stitch_profile):
    result, _ = stitch_profile("--", sys.executable, "generate.py", 4)
    line = line_with(here / "generate.py", "planted: sync")
    assert ("host-sync", "generate.py", line) in placed(result)
