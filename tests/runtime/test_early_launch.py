"""A kernel that starts early must wait before it uses a tensor, whatever an edit did to it."""

import pytest

from helpers import write
from stitch_runtime.build import HOST, build
from stitch_runtime.errors import BuildError
from stitch_runtime.source.steps import name_at
from stitch_runtime.source.waits import races

EARLY = "launch_early(scale_kernel, {1, 32, 0, at.stream}, out.data, x.data, 4);"
WAIT, WORK = "wait_for_inputs();", "out[i] = x[i];"
EPILOGUE = "const auto epilogue = [&](int j) { out[j] = 1; };"


def program(body, launch=EARLY, before=""):
    return f"""{before}
__global__ void scale_kernel(float* __restrict__ out, const float* x, const int64_t count) {{
  const int i = threadIdx.x % count;
  {body}
}}
void launch_scale(const Launch& at, In<float> x, Out<float> out) {{ {launch} }}
"""


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (f"{WAIT} {WORK}", None),
        (f"if (i < 2) prefetch(x + i); prefetch(x, count); {WAIT} {WORK}", None),
        (f"{EPILOGUE} Tiles::run<4>({{1, count}}, x, epilogue);", None),
        (WORK, "uses out before"),
        (f"// {WAIT}\n", "never waits"),
        (f"const float first = x[0]; {WAIT} {WORK}", "uses x before"),
        (f"if (i == 0) {WAIT} {WORK}", "uses out before"),
        (f"if (i >= count) return; {WAIT} {WORK}", "may return before"),
        (f"{EPILOGUE} epilogue(0); {WAIT}", "uses epilogue before"),
        (f"const auto first = [&] {{ return x[0]; }}(); {WAIT}", "uses x before"),
        (f"{EPILOGUE} Tiles::run<4>({{1, int(x[0])}}, x, epilogue);", "uses x before"),
    ],
)
def test_the_wait_comes_before_any_use_of_a_tensor(body, fault):
    found = list(races(program(body)))
    assert [(line, fault in message) for line, message in found] == [(2, True)] * bool(fault)


def test_only_a_kernel_that_starts_early_has_to_wait():
    assert not list(races(program(WORK, "scale_kernel<<<1, 32, 0, at.stream>>>(out.data);")))
    assert list(races(program(WORK, "Tiles::launch(scale_kernel, at.stream, x, out.data);")))
    assert list(races(program(WORK, "auto chosen = scale_kernel; launch_early(chosen, {});")))
    own_loop = "struct Own { __device__ static void run(const float*) {} };"
    assert list(races(program("Own::run(x);", before=own_loop)))


def test_a_race_does_not_build(tmp_path):
    with pytest.raises(BuildError, match=r"racy.cu:1:1: error: scale_kernel starts early"):
        build(write(tmp_path / "racy.cu", program(WORK)), HOST)


def test_the_editor_knows_a_launcher_by_its_early_launch():
    assert name_at(program(WAIT), 6) == "launch_scale"
