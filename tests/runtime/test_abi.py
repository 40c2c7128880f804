"""The C interface, used as a program without the wrapper would use it."""

import itertools
import subprocess

import pytest
import torch
from torch import nn

from helpers import Function, stitch, write
from stitch_runtime import StitchError, abi, build, support
from stitch_runtime.build import toolchain


def function(m, x):
    skip = m.layers[0](x).tanh()
    y = skip
    for layer in m.layers[1:]:
        y = layer(y).tanh()
    return (y + skip).sort(1).values * 2


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))
    return stitch(
        tmp_path_factory.mktemp("abi"), Function(function, layers=layers), torch.randn(4, 64)
    )


@pytest.fixture
def context(pair):
    return abi.Context(build.build(pair.cuda, build.HOST))


def test_steps_have_ids_lines_and_segments(context):
    program = context.describe()
    line = function.__code__.co_firstlineno + 1
    assert (program.steps[0].id, program.steps[0].source) == ("layers.0", f"test_abi.py:{line}")
    assert [step.id for step in program.steps if step.kind == "external"] == ["sort"]
    assert program.segments == [[0, 10], [11, 12]]
    assert program.sizes == {"batch": 4}


def test_temporaries_share_the_workspace_unless_alive_together(context):
    program = context.describe(abi.integers([100]))
    lives = {}
    for number, step in enumerate(program.steps):
        for index in step.reads + step.writes:
            if program.tensors[index].role == "temp":
                lives.setdefault(index, []).append(number)
    for (a, first), (b, second) in itertools.combinations(lives.items(), 2):
        if first[0] <= second[-1] and second[0] <= first[-1]:
            assert abs(program.tensors[a].offset - program.tensors[b].offset) >= 100 * 64 * 4
    assert len(lives) == 11
    assert program.workspace_bytes == (3 + 1) * 100 * 64 * 4  # and room to stage the input


def test_a_range_of_steps_runs_alone(pair, context):
    program, sizes = context.describe(), abi.integers([4])
    weights = [pair.original.get_parameter(info.name) for info in program.declared("weight")]
    x, workspace = torch.randn(4, 64), torch.zeros(program.workspace_bytes // 4)
    arguments = abi.pointers([x.data_ptr(), 0])
    with pytest.raises(StitchError, match="stitch_prepare must come before"):
        context.run(sizes, arguments, workspace.data_ptr(), (0, 1), 0)
    context.prepare(abi.pointers([weight.data_ptr() for weight in weights]), 0, 0)
    context.run(sizes, arguments, workspace.data_ptr(), (0, 2), 0)
    start = program.tensors[program.steps[1].writes[0]].offset // 4
    torch.testing.assert_close(
        workspace[start : start + 256], pair.original.layers[0](x).tanh().flatten()
    )
    for steps, complaint in (((10, 11), "the caller must run"), ((0, 13), "outside the program")):
        with pytest.raises(StitchError, match=complaint):
            context.run(sizes, arguments, workspace.data_ptr(), steps, 0)


def test_a_c_program_links_against_the_nvcc_build(pair, tmp_path):
    source = write(
        tmp_path / "main.c",
        """
        #include <stdio.h>
        #include "abi.h"
        int main(void) {
          stitch_context* context = stitch_create(0, 0, NULL);
          size_t few, many;
          const int64_t small = 1, large = 101;
          stitch_workspace_size(context, &small, &few);
          stitch_workspace_size(context, &large, &many);
          printf("%d %zu", stitch_abi_version(), many - few);
          stitch_destroy(context);
        }
        """,
    )
    compiler, library = toolchain.find_host_compiler().path, build.build(pair.cuda, "sm_80")
    command = [compiler, f"-I{support.SOURCE}", "-x", "c", source, "-x", "none", library]
    subprocess.run([*command, "-o", tmp_path / "main"], check=True)
    assert subprocess.check_output(tmp_path / "main", text=True) == f"2 {4 * 100 * 64 * 4}"
