"""Profiles on their lines, over the protocol."""

import shutil

import pytest

from helpers import ROOT, edit, line_with

pytest.importorskip("pytest_lsp")

from editing import descendants_with, editing, until


@pytest.fixture(autouse=True)
def captures(tmp_path):
    shutil.copytree(ROOT / "tests/profiles/captures", tmp_path, dirs_exist_ok=True)


def line_of(diagnostic):
    return diagnostic.range.start.line + 1


def links(diagnostic):
    places = (link.location for link in diagnostic.related_information)
    return [(place.uri, place.range.start.line + 1) for place in places]


async def test_recorded_profiles_land_on_their_lines(tmp_path):
    source, cuda = tmp_path / "gated_mlp.py", tmp_path / "gated_mlp_cuda.cu"
    work, step = line_with(source, "return x + "), line_with(cuda, 'step("gate"')
    async with editing(tmp_path, onSave="off", hotspots=10) as editor:
        editor.open(source), editor.open(cuda)
        assert await editor.execute("report", source) is None
        await editor.execute("profile", source, "Model", "gated_mlp.sqlite")
        (gate,) = (each for each in editor.diagnostics(cuda, "hotspot") if line_of(each) == step)
        assert "%" in gate.message and links(gate) == [(source.as_uri(), work)]
        (python,) = (
            each for each in editor.diagnostics(source, "hotspot") if line_of(each) == work
        )
        assert (cuda.as_uri(), step) in links(python)

        hints = await editor.hints(source)
        assert [*hints] == [work - 1, work] and "µs" in hints[work].label
        assert hints[work].position.character == len(source.read_text().split("\n")[work - 1])
        assert {step, line_with(cuda, "void silu_mul")} <= {*await editor.hints(cuda)}
        hover = await editor.hover(source, work)
        assert "`silu_mul_kernel`" in hover and "704" in hover and "**Original" in hover
        assert await editor.hover(source, 1) is None
        assert "silu_mul_kernel" in (await editor.execute("report", cuda))["html"]

        editor.configure(onSave="off", hotspots=1)
        await until(lambda: len(editor.diagnostics(cuda)) == 1)
        editor.type(cuda, "// ", "\n// ")
        assert await editor.hints(cuda) == {} and editor.diagnostics(cuda) == []
        editor.save(cuda)
        await until(lambda: not editor.diagnostics(source))
        assert await editor.hints(source) == {}

        source, cuda = tmp_path / "planted.py", tmp_path / "planted.cu"
        editor.configure(onSave="off", hotspots=10)
        await editor.execute("profile", source, None, (tmp_path / "planted.sqlite").as_uri())
        assert line_of(*editor.diagnostics(source, "host-sync")) == line_with(source, ".item()")
        (strided,) = editor.diagnostics(cuda, "uncoalesced")
        assert "memory-bound" in strided.message
        assert links(strided) == [(source.as_uri(), line_with(source, "planted: uncoalesced"))]
        edit(cuda, "__global__", "\n__global__")
        await until(lambda: not editor.diagnostics(cuda))

        await editor.execute("profile", source, None, "planted.py")
        assert "is not an .nsys-rep" in editor.client.messages[-1].message


async def test_nsight_computes_csv_lands_on_a_cuda_file_by_itself(tmp_path):
    cuda = tmp_path / "planted.cu"
    (tmp_path / "planted.py").unlink()
    async with editing(tmp_path, onSave="off", hotspots=10) as editor:
        await editor.execute("profile", editor.open(cuda), None, "planted.raw.csv")
        kernel = line_with(cuda, "void transpose_kernel")
        assert line_of(*editor.diagnostics(cuda, "uncoalesced")) == kernel
        assert "124 µs" in (await editor.hints(cuda))[kernel].label
        assert "Nsight Compute" in await editor.hover(cuda, kernel)


@pytest.mark.gpu
async def test_a_save_brings_a_verdict_and_then_live_hotspots(tmp_path):
    source, cuda = tmp_path / "gated_mlp.py", tmp_path / "gated_mlp_cuda.cu"
    cuda.unlink(), cuda.with_suffix(".py").unlink()
    async with editing(tmp_path, onSave="verify") as editor:
        assert (await editor.execute("run", editor.open(source)))["timing"]
        editor.type(editor.open(cuda), "* sigmoid(", "+ sigmoid(")
        editor.save(cuda)
        await until(lambda: editor.diagnostics(cuda, "wrong-result"))

        editor.configure(onSave="profile")
        editor.type(cuda, "+ sigmoid(", "* sigmoid(")
        editor.save(cuda)
        await editor.state("verified, ")
        await editor.rest()
        assert editor.jobs[-2:] == ["Verify Model", "Profile Model"]
        work = line_with(source, "return x + ")
        hover = await editor.hover(source, work)
        print(editor.pairs, hover, *editor.diagnostics(source), *editor.diagnostics(cuda), sep="\n")
        assert work in map(line_of, editor.diagnostics(source, "hotspot"))
        assert (source.as_uri(), work) in [
            link for each in editor.diagnostics(cuda, "hotspot") for link in links(each)
        ]
        assert "Nsight Systems" in hover
        assert descendants_with("maps", "nvidia-uvm") == [], "an idle server holds the GPU"
