import time

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, edit, line_with, stitch, write
from stitch_agents.coder.edits import screen
from stitch_agents.verifier import symbols
from stitch_runtime import build, support
from stitch_runtime.build.compilers import Nvcc
from stitch_runtime.build.partition import KERNELS, partition
from stitch_runtime.errors import BuildError

COUNT = 3 * KERNELS


def kernel(n):
    return (
        f"\n// step {n}\n__global__ void add_{n}(float* x) {{\n  *x += {n}.0f;\n}}\n\n"
        f"void launch_{n}(const Launch& at, Out<float> x) {{\n"
        f"  add_{n}<<<1, 1, 0, at.stream>>>(x.data);\n}}\n"
    )


@pytest.fixture
def source(tmp_path):
    support.install(folder := tmp_path / "é, dir")
    steps = "".join(f'  p.step("{n}", "", launch_{n}, out);\n' for n in range(COUNT))
    return write(
        folder / "long.cu",
        f'#include "{support.folder_name()}/stitch.cuh"\n\nusing namespace stitch;\n'
        + "".join(map(kernel, range(COUNT)))
        + '\nvoid stitch::define(Program& p) {\n  auto out = p.output<float>("out", {1});\n'
        + f"{steps}}}\n",
    )


def kernels_by_part(source):
    return [part.body.count("__global__") for part in partition(source, source.read_bytes())]


@pytest.mark.parametrize("saved", [bytes, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n")])
def test_every_line_keeps_its_number(source, saved):
    source.write_bytes(saved(source.read_bytes()))
    assert kernels_by_part(source) == [KERNELS] * 3 + [0]
    lines = source.read_bytes().decode("latin-1").split("\n")
    for part in partition(source, source.read_bytes()):
        own = part.body.split("\n")[1:]
        assert [line.strip() for line in own] == [
            line.strip() for line in lines[part.line : part.line + len(own)]
        ]


def test_a_layers_function_goes_into_the_last_part(source):
    layer = 'void layer(Program p, Tensor<float> x) { p.step("a", "", launch_3, x); }\n'
    edit(source, "void stitch::define", f"{layer}void stitch::define")
    edit(source, 'p.step("3", "", launch_3, out);', 'layer(p.layer("h", 0), out);')
    assert kernels_by_part(source) == [KERNELS] * 3 + [0]
    assert len(build.compile_unit(source, build.HOST)) == 4


def test_kernels_that_share_a_variable_stay_together(source):
    edit(source, "// step 3\n", "static __device__ float shared;\n")
    edit(source, f"*x += {KERNELS + 4}.0f", "*x += shared")
    assert kernels_by_part(source) == [KERNELS + 5, KERNELS, KERNELS - 5, 0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("using namespace", '#include "own.cuh"\nusing namespace'),
        ("// step 3\n", "#define float double\n"),
        ("  *x += 3.0f;", "#undef NDEBUG\n  *x += 3.0f;"),
        ("// step 3\n", "using namespace std;\n"),
        ("// step 3\n", "template <> __device__ float stitch::relu(float x) { return x; }\n"),
        ("// step 3\n", "bool operator==(Activation, Activation) { return true; }\n"),
        ("void launch_3(", "static void launch_3("),
        ("void stitch::define(Program& p) {", "int n = 1;\nvoid stitch::define(Program& p) { n++;"),
    ],
)
def test_a_file_stays_whole_where_a_cut_could_change_it(source, old, new):
    edit(source, old, new)
    assert kernels_by_part(source) == []


@pytest.mark.parametrize("target", [build.HOST, "sm_80"])
def test_an_edit_compiles_one_part_again_and_an_error_names_its_line(source, target):
    first = build.compile_unit(source, target)
    edit(source, "*x += 20.0f", "*x -= 20.0f")
    second = build.compile_unit(source, target)
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, True, True]

    edit(source, "*x += 40.0f", "*x += missing")
    with pytest.raises(BuildError) as failure:
        build.compile_unit(source, target)
    line = line_with(source, "missing")
    assert (f"long.cu:{line}:" if target == build.HOST else f"long.cu({line})") in failure.value.log


def test_a_check_compiles_only_the_edited_kernel_and_at_first_only_its_body(source, monkeypatch):
    head, forward = source.read_text().split(kernel(0))[0], "void stitch::define(Program& p) {}\n"
    source.write_text(head + kernel(0) + kernel(1) + forward)
    first = build.compile_unit(source, "sm_80", "kernels")
    monkeypatch.setattr(Nvcc, "compile", lambda *_: pytest.fail("The host code is the same."))
    edit(source, "*x += 0.0f;", f"*x += 0.0f;\n  *x *= {time.time_ns()}.0f;")
    second = build.compile_unit(source, "sm_80", "host code")
    assert [old == new for old, new in zip(first, second, strict=True)] == [False, True, True]
    assert first[0].read_bytes() != second[0].read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("*x += 3.0f", "{ *x -= 3.0f; }", True),
        ("// step 3\n", "// Another comment.\n", True),
        ("add_3(float* x)", "add_3(float* x, int2 n = {})", False),
        ("void add_3", "void __launch_bounds__(32) add_3", False),
        ("add_3<<<1, 1", "add_3<<<1, 2", False),
    ],
)
def test_host_code_is_all_but_the_kernels_bodies(source, old, new, is_same):
    before = partition(source, source.read_bytes(), 1)[3].host_code()
    edit(source, old, new)
    assert (partition(source, source.read_bytes(), 1)[3].host_code() == before) == is_same


def test_no_text_is_left_out(source):
    source.write_text(f"{source.read_text()}/* unclosed\n")
    with pytest.raises(BuildError, match="unterminated comment"):
        build.compile_unit(source, build.HOST)


def test_what_only_builds_whole_is_built_whole(source):
    edit(source, "// step 3\n", "constexpr int first = 1, second = 2;\n")
    edit(source, "*x += 40.0f", "*x += second")
    assert len(kernels_by_part(source)) > 1 and len(build.compile_unit(source, build.HOST)) == 1


def test_the_screen_of_a_reply_sees_every_part(source):
    class OnHost:
        device = torch.device("cpu")

    assert screen.foreign_symbols(symbols._undefined(OnHost, source, "parts"), on_host=True) == []
    edit(source, "  add_20<<<", "  if (system(nullptr)) return;\n  add_20<<<")
    assert screen.foreign_symbols(symbols._undefined(OnHost, source, "parts"), on_host=True) == [
        "system"
    ]


def test_a_generated_program_runs_from_its_parts(tmp_path, device, strict):
    layers = nn.Sequential(*(nn.LayerNorm(n) for n in range(4, KERNELS + 6)))
    module = Function(lambda m, x: [f(x[:, : len(f.weight)]) for f in m.layers], layers=layers)
    made = stitch(tmp_path, module, x := torch.randn(3, 32))
    assert len(kernels_by_part(made.cuda)) == 3
    original, drop_in = made.instances(device)
    assert_matches(drop_in(x.to(device)), original(x.to(device)))
