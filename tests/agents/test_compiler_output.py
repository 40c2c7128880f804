from helpers import write
from stitch_agents.verifier.compiler_output import sanitizer_findings

RACE = """
========= Error: Race reported between Write access at norm_kernel(float *)+0x90 in kernel.cuh:61
=========     and Read access at norm_kernel(float *)+0xf0 in kernel.cuh:64 [128 hazards]
"""


def test_a_fault_inside_a_header_is_also_on_the_kernel_that_the_report_names(tmp_path):
    text = "__global__ void kernel(float* x) {}\n__global__ void norm_kernel(float* x) {}\n"
    sources = [write(tmp_path / "model_cuda.cu", text), write(tmp_path / "kernel.cuh", "")]
    found = sanitizer_findings(RACE, "racecheck", sources, ("", 1))
    assert [(f.file, f.line) for f in found] == [(str(sources[1]), 61), (str(sources[0]), 2)]
    assert found[1].message.startswith("In kernel.cuh:61, from norm_kernel: A race")


def test_a_race_without_source_lines_names_its_kernel(tmp_path):
    sources = [write(tmp_path / "model_cuda.cu", "")]
    (found,) = sanitizer_findings(RACE, "racecheck", sources, ("model_cuda.cu", 1))
    assert "without source lines" in found.message and "norm_kernel" in found.message
