from helpers import write
from stitch_agents.verifier.compiler_output import has_only_library_races, sanitizer_findings

RACE = """
========= Error: Race reported between Write access at norm_kernel(float *)+0x90 in kernel.cuh:61
=========     and Read access at norm_kernel(float *)+0xf0 in kernel.cuh:64 [128 hazards]
"""
LIBRARY_RACE = """
========= Error: Race reported between Read access at nvjet_sm90_tst_96x192_64x5_1x2+0x970
=========     and Write access at nvjet_sm90_tst_96x192_64x5_1x2+0x1a40 [8 hazards]
=========
"""
TOTALS = "========= RACECHECK SUMMARY: 1 hazard displayed ({}, 0 warnings)\n"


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


def test_a_race_within_cublaslt_is_not_the_candidates(tmp_path):
    sources, where = [write(tmp_path / "model_cuda.cu", "")], ("model_cuda.cu", 1)
    assert sanitizer_findings(LIBRARY_RACE, "racecheck", sources, where) == []
    (own,) = sanitizer_findings(LIBRARY_RACE + RACE, "racecheck", sources, where)
    assert "norm_kernel" in own.message
    assert has_only_library_races(LIBRARY_RACE + TOTALS.format("1 error"))


def test_races_within_cublaslt_hide_no_report_that_is_missing():
    assert not has_only_library_races(LIBRARY_RACE)  # it did not finish
    assert not has_only_library_races(LIBRARY_RACE + TOTALS.format("2 errors"))
