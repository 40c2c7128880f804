"""The one parser of a `.cu` file's steps, on generated, hand-edited and broken text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, write
from stitch_runtime import abi, build, support
from stitch_runtime.errors import StitchError
from stitch_runtime.source.definitions import read_source
from stitch_runtime.source.steps import Citation, name_at, outline

TEXT = """\
#include "stitch_0/stitch.cuh"

using namespace stitch;

__global__ void twice(const float* x, float* out) { out[0] = x[0] * 2; }

void launch_twice(const Launch& at, In<float> x, Out<float> out) {
  twice<<<1, 1, 0, at.stream>>>(x.data, out.data);
}

Tensor<float> block_forward(Program p, Tensor<float> x) {
  // net.py:7  y = self.fc(x)
  auto y = p.temp<float>("fc", {4});
  p.step("fc", "net.py:7 from m.py:3", launch_twice, x, y);
  auto z = p.temp<float>("/add{_i+1}", {4});
  p.step("/add{_i+1}", "net.py:7", launch_twice,
         y, z);
  return z;
}

void stitch::define(Program& p) {
  auto x = p.input<float>("x", {4});
  for (int i = 0; i < 2; ++i)
    x = block_forward(p.layer("h", i), x);

  auto out = p.output<float>("gr\\303\\266\\303\\237e", {4});
  p.step("gr\\303\\266\\303\\237e", "m.py:4", launch_twice, x, out);
}
"""
LOOP = "for (int i = 0; i < 2; ++i)"
FC = 'p.step("fc", "net.py:7 from m.py:3", launch_twice, x, y);'
IDS = "h.0.fc add h.1.fc add_2 größe"


def ids(text):
    return " ".join(step.id for step in outline(text).steps)


def edited(old, new):
    assert old in TEXT
    return TEXT.replace(old, new)


def test_each_layers_step_has_the_line_that_states_it():
    found = outline(TEXT)
    assert [step.site.line for step in found.steps] == [14, 16, 14, 16, 27]
    fc, add, *_, last = (step.site for step in found.steps)
    assert (fc.lines, add.lines, last.lines) == (range(12, 15), range(15, 18), range(26, 28))
    assert fc.citations == (Citation("net.py", 7, "y = self.fc(x)"), Citation("m.py", 3))
    assert (add.citations, last.citations) == (fc.citations[:1], (Citation("m.py", 4),))
    assert fc.kernels == (5,) and found.tensors == {"x", *IDS.split()}
    assert [name_at(TEXT, line) for line in (5, 13, 17, 23)] == ["twice", "h.0.fc", "add", None]


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    saved = "\ufeff" + TEXT.replace("\n", "\r\n")
    (file := tmp_path / "m.cu").write_bytes(saved.encode())
    assert outline(saved) == outline(read_source(file)) == outline(TEXT)
    assert name_at(saved, 5) == "twice"


HAND_EDITS = [
    (FC, f"// {FC}", "add add_2 größe"),
    (FC, f"/* {FC} */", "add add_2 größe"),
    (FC, f"\n#if 0\n{FC}\n#endif\n", "add add_2 größe"),
    (FC, f"if (p.index() == 1) {FC}", "add h.1.fc add_2 größe"),
    (FC, f"if (p.index() < 1) {{ {FC} }} else {FC.replace('fc', 'b')}", IDS.replace("1.fc", "1.b")),
    (FC, f"{FC} if (p.index() % 2 == 1 && p.index()) return y;", "h.0.fc add h.1.fc größe"),
    (
        LOOP,
        "constexpr int n = 9; for (int i = 3; i <= n; i += 6)",
        "h.3.fc add_4 h.9.fc add_10 größe",
    ),
    (LOOP, "for (int i = 1; i >= 0; i--)", "h.1.fc add_2 h.0.fc add größe"),
    (
        'p.layer("h", i)',
        'p.layer("s", 1).layer("h", 2 * i)',
        "s.1.h.0.fc add s.1.h.2.fc add_3 größe",
    ),
    ('p.layer("h", i)', 'p.layer("", i)', "0.fc add 1.fc add_2 größe"),
    ('"/add{_i+1}"', '"a{7-2*i}.b{i}"', "h.0.fc h.0.a7.b0 h.1.fc h.1.a5.b1 größe"),
]


@pytest.mark.parametrize(("old", "new", "steps"), HAND_EDITS)
def test_hand_edits(old, new, steps):
    assert ids(edited(old, new)) == steps


def described(folder, text):
    support.install(folder)
    cuda = write(folder / "m.cu", text.replace("stitch_0", support.folder_name()))
    return abi.Context(build.build(cuda, build.HOST)).describe()


@pytest.mark.parametrize(("old", "new", "steps"), HAND_EDITS[-3:])
def test_the_program_names_its_steps_as_the_parser_does(old, new, steps, tmp_path):
    assert [step.id for step in described(tmp_path, edited(old, new)).steps] == steps.split()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{_i+1}", "{layer}", r"/add\{layer\} has a malformed"),
        ('p.temp<float>("fc", {4})', 'p.find<float>("y")', r"no float32 tensor named h\.0\.y"),
    ],
)
def test_a_mistaken_name_is_a_clear_error(old, new, message, tmp_path):
    with pytest.raises(StitchError, match=message):
        described(tmp_path, edited(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* 2; }", "* (2; {"),
        ("out.data);\n}", "out.data);"),
        ('("fc", {4});', '("fc", {4'),
        ("launch_twice, x, y);", "launch_twice, x, y"),
        ('("x", {4});', '("x, {4});'),
        ("  return z;\n}", "  return z;\n}}"),
        ("x, out);\n}", "x,"),
    ],
)
def test_a_mistake_hides_no_step(old, new):
    assert ids(edited(old, new)) == IDS


def test_a_loop_that_cannot_be_counted_runs_once_and_an_endless_one_ends():
    assert ids(edited("i < 2", "i < count()")) == "h.{i}.fc add{_i+1} größe"
    assert ids(edited("i < 2", "i > -1")).endswith("größe")


@given(st.integers(0, len(TEXT)), st.integers(0, 30), st.text('fori (){};,="/*\\\n#', max_size=6))
def test_any_text_has_steps_on_its_own_lines(start, length, typed):
    text = TEXT[:start] + typed + TEXT[start + length :]
    assert all(0 < step.site.line <= text.count("\n") + 1 for step in outline(text).steps)


def test_a_file_of_format_1():
    text = read_source(ROOT / "tests/profiles/captures/gated_mlp_cuda.cu")
    lines, steps = text.split("\n"), outline(text).steps
    assert len(steps) == text.count("p.step(") + text.count("p.prepare(") > 3
    assert all(f'("{step.id}"' in lines[step.site.line - 1] for step in steps)
