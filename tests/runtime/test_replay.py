"""Whatever the caller's addresses do, each step runs once, on this call's tensors."""

import pytest
import torch

from helpers import write
from stitch_runtime import abi, build, support
from stitch_runtime.generated import target_of

STEPS = 9
PROGRAM = """
#include "SUPPORT/stitch.cuh"
using namespace stitch;

__global__ void add_kernel(int64_t* total, const int32_t* x, int count) {
  for (int i = 0; i < count; ++i) *total += x[i];
}
void launch_add(const Launch& at, In<int32_t> x, InOut<int64_t> total) {
  add_kernel<<<1, 1, 0, at.stream>>>(total.data, x.data, int(x.numel()));
}

__global__ void report_kernel(int64_t* out, const int64_t* total, const int32_t* x, int launches) {
  out[0] = *total, out[1] = int64_t(x), out[2] = launches;
}
void launch_report(const Launch& at, In<int64_t> total, In<int32_t> x, Out<int64_t> out) {
  static int launches;
  report_kernel<<<1, 1, 0, at.stream>>>(out.data, total.data, x.data, ++launches);
}

void stitch::define(Program& p) {
  auto x = p.input<int32_t>("x", {p.size("length", 7)});
  auto total = p.state<int64_t>("total", {});
  for (int i = 0; i < STEPS; ++i) p.layer(i).step("add{i}", "", launch_add, x, total);
  p.step("report", "", launch_report, total, x, p.output<int64_t>("out", {3}));
}
"""


@pytest.fixture
def run(tmp_path, device):
    """A call checks its result, and says whether the last step read `x` where it lies."""
    support.install(tmp_path)
    text = PROGRAM.replace("SUPPORT", support.folder_name()).replace("STEPS", str(STEPS))
    context = abi.Context(
        build.build(write(tmp_path / "p.cu", text), target_of(torch.device(device)))
    )
    context.prepare(abi.pointers([]), 0, 0)
    sizes, total, wanted = abi.integers([7]), torch.tensor(0, device=device), [0]
    workspace = torch.empty(context.workspace_size(sizes), dtype=torch.uint8, device=device)

    def call(x, out, workspace=workspace):
        wanted[0] += STEPS * int(x.random_(100).sum())
        arguments = abi.pointers([tensor.data_ptr() for tensor in (x, total, out)])
        context.run(sizes, arguments, workspace.data_ptr(), abi.ALL_STEPS, 0)
        assert out[0] == total == wanted[0]
        return bool(out[1] == x.data_ptr())

    call.context = context
    return call


def tensors(count, device):
    inputs = [torch.empty(7, dtype=torch.int32, device=device) for _ in range(count)]
    return inputs, [torch.empty(3, dtype=torch.int64, device=device) for _ in range(count)]


def test_a_few_sets_of_addresses_each_get_one_graph(run, device):
    pairs = [*zip(*tensors(3, device), strict=True)]
    assert all(run(*pair) for pair in pairs * 2)
    launches = [int(out[2]) for _, out in pairs]
    assert all(run(*pair) for pair in pairs * 2)
    assert device == "cpu" or launches == [out[2] for _, out in pairs]


def test_an_input_that_keeps_moving_is_staged_until_it_rests(run, device):
    inputs, outputs = tensors(12, device)
    in_place = [*map(run, inputs, outputs)]
    assert all(in_place[:6]) and not any(in_place[6:])
    totals = [int(out[0]) for out in outputs]
    assert totals == sorted({*totals})  # no call wrote to an earlier result
    assert [run(inputs[0], outputs[0]) for _ in range(70)][::69] == [False, True]


def test_the_shapes_of_the_arguments_are_those_described(run):
    context, sizes = run.context, abi.integers([40])
    like, wanted = (context.describe(s).declared("input", "state", "output") for s in (None, sizes))
    assert context.arguments(sizes, like) == wanted and wanted[0].shape == [40]


def test_a_workspace_that_keeps_moving_leaves_nothing_in_a_graph(run, device):
    size = run.context.workspace_size(abi.integers([7]))
    workspaces = [torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(12)]
    assert all(map(run, *tensors(12, device), workspaces))
    assert not any(workspace.any() for workspace in workspaces)
