"""Stitching again keeps the edits whose steps are unchanged, and shows the rest."""

import shutil

import pytest

from helpers import ROOT, codes, edit, job, write
from stitch_agents.coder.merging import merge
from stitch_agents.jobs import Status

SNAPSHOTS = ROOT / "tests/compiler/snapshots"
BASE = """\
// A header.
#include "stitch_00000000/stitch.cuh"

// a
__global__ void a_kernel(float* out) { *out = 1; }
void launch_a(const Launch& at, Out<float> out) { a_kernel<<<1, 1>>>(out.data); }

// b
__global__ void b_kernel(float* out) { *out = 2; }
void launch_b(const Launch& at, In<float> x, Out<float> out) { b_kernel<<<2, 2>>>(out.data); }

void stitch::define(Program& p) {
  // m.py:5  first
  auto t = p.temp<float>("t", {4});
  p.step("a", "m.py:5", launch_a, t);
  auto y = p.output<float>("y", {4});
  p.step("b", "m.py:6", launch_b, t, y);
}

// Stitched for the forward pass 0000
"""
MOVED = {"m.py:5": "m.py:8", "m.py:6": "m.py:9", "pass 0000": "pass 1111", "_0000": "_1111"}
NEW_B = {"*out = 2;": "*out = 20;"}
HELPER = {"\n// a\n": "\n__device__ int one() { return 1; }\n\n// a\n"}
OWN_A = {"*out = 1;": "*out = one();"}
OWN_B = {"*out = 2;": "*out = 2 * one();"}
REPLACED_A = {
    "\n\n// b": "\n\nvoid launch_fast(const Launch& at, Out<float> out) {}\n\n// b",
    "launch_a, t": "launch_fast, t",
}
FUSED = {
    '\n  // m.py:5  first\n  auto t = p.temp<float>("t", {4});': "",
    '\n  p.step("a", "m.py:5", launch_a, t);': "",
    "launch_b, t, y": "launch_b, y",
    "In<float> x, ": "",
}
NEW_STEP = {"  auto y =": '  p.step("c", "m.py:7", launch_a, t);\n  auto y ='}


def changed(*changes, text=BASE):
    for old, new in (pair for change in changes for pair in change.items()):
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    ("carried", "lost", "generated"),
    [
        ([HELPER, OWN_A], [], [NEW_B]),
        ([HELPER, OWN_A], [OWN_B], [NEW_B]),
        ([], [HELPER, OWN_B], [NEW_B]),
        ([], [{"<<<2, 2>>>": "<<<1, 4>>>"}], [NEW_B]),
        ([REPLACED_A], [], [NEW_B, NEW_STEP]),
        ([], [REPLACED_A], [{"*out = 1;": "*out = 10;"}]),
        ([], [REPLACED_A], [{'"t", {4}': '"t", {8}'}]),
        ([FUSED], [], []),
        ([], [FUSED], [NEW_B]),
        ([{"// b\n": "// b, with my note\n"}], [], [NEW_B]),
        ([{'cuh"\n': 'cuh"\n#include "stitch_00000000/more.cuh"\n'}], [], [NEW_B]),
        ([], [{"// b\n": "// b, with my note\n"}], [{"b_kernel": "c_kernel"}]),
    ],
)
def test_what_is_carried_and_what_is_shown(carried, lost, generated):
    mine = changed(*carried, *lost)
    merged = merge(BASE, mine, changed(*generated, MOVED), "m.cu")
    moves = {old: new for old, new in MOVED.items() if old in changed(*carried, *generated)}
    assert merged.text == changed(*carried, *generated, moves)
    only_mine = {*mine.split("\n")} - {*changed(*carried).split("\n")}
    assert {line[1:] for line in merged.rest.split("\n")[2:] if line[:1] == "+"} - {""} == only_mine


def test_steps_in_a_new_order_are_not_dropped_unseen():
    step, other = (
        '  p.step("a", "m.py:5", launch_a, t);\n',
        '  auto y = p.output<float>("y", {4});\n',
    )
    mine = changed({step + other: other + step})
    assert merge(BASE, mine, BASE, "m.cu").text == mine
    assert merge(BASE, mine, changed(NEW_B), "m.cu").rest


@pytest.mark.parametrize("name", ["llama", "unet"])
def test_real_programs_merge_into_themselves(name):
    one, other = ((SNAPSHOTS / f"{n}_cuda.cu").read_text() for n in (name, "gated_mlp"))
    assert merge(one, one, other, "m.cu").text == other == merge(other, other, other, "m.cu").text
    mine = one.replace("#pragma unroll", "#pragma unroll 2") + "// The end.\n"
    merged = merge(one, mine, one.replace(".py:", ".py:1"), "m.cu")
    assert merged.rest == "" and merged.text.count("unroll 2") == mine.count("unroll 2") > 0
    assert "// The end." in merged.text and merged.text.count(".py:1") == one.count(".py:")


def test_an_edit_lasts_until_its_own_step_changes(pool, moved):
    cuda = moved.with_name("model_cuda.cu")
    write(moved.with_name("gain.cuh"), "constexpr float my_gain = 2.0f;\n")
    edit(cuda, "\nusing namespace", '#include "gain.cuh"\n\nusing namespace')
    edit(cuda, "* 2.0f", "* my_gain")
    cuda.write_bytes(b"// caf\xe9\r\n" + cuda.read_bytes().replace(b"\n", b"\r\n"))
    edit(moved, "y = torch.relu(self.fc(x))", "\n        y = torch.relu(self.fc(x.sin()))")
    result = job(pool, "run", moved)
    assert (result.correct, codes(result), result.diff) == (True, ["edits-carried"], "")
    mine = cuda.read_bytes()
    assert all(part in mine for part in (b"* my_gain", b"sin(", b"\xe9"))
    assert not [*moved.parent.glob("*.bak")]

    edit(moved, "* 2", "* 4")
    result = job(pool, "run", moved)
    assert (result.status, codes(result)) == (Status.BAD_INPUT, ["hand-edited"])
    assert "* my_gain" in result.diff and "gain.cuh" not in result.diff
    assert cuda.read_bytes() == mine

    assert job(pool, "run", moved, force=True).diff == result.diff
    assert b"* 4.0f" in cuda.read_bytes() and b"gain.cuh" in cuda.read_bytes()
    assert moved.with_name("model_cuda.cu.1.bak").read_bytes() == mine


def test_without_the_generated_text_edits_are_refused_at_once(pool, moved):
    shutil.rmtree(*moved.parent.glob("stitch_*/generated"))
    edit(moved.with_name("model_cuda.cu"), "// ", "// Mine. ")
    result = job(pool, "run", moved)
    assert codes(result) == ["hand-edited"] and not result.diff
