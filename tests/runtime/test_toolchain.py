"""Which toolkit and host compiler are chosen, on machines that are described by scripts."""

import subprocess

import pytest

from helpers import write
from stitch_runtime.build import toolchain
from stitch_runtime.errors import MissingToolError

choose = toolchain.find_nvcc.__wrapped__

# It refuses what a real one refuses, in the same words.
NVCC = """\
#!/bin/sh
case "$*" in
  --version) echo 'Cuda compilation tools, release {version}, V{version}.1'; exit;;
  *compute_1[02]0a*) {old} && echo "nvcc fatal   : Unsupported gpu architecture 'it'" && exit 1;;
esac
if [ "$($2 --version)" -gt {newest_gcc} ]; then
  echo "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than" \\
    "{newest_gcc} are not supported! The nvcc flag '-allow-unsupported-compiler' can be used"
  exit 1
fi
for out; do :; done; echo > "$out"
"""
NEWEST_GCC = {"12.4": 13, "12.9": 14, "13.0": 15}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(torch_cuda, toolkits, compilers):
        for version in toolkits:
            old = str(version < "12.8").lower()
            script = NVCC.format(version=version, old=old, newest_gcc=NEWEST_GCC[version])
            write(tmp_path / version / "bin" / "nvcc", script).chmod(0o755)
        for name, major in compilers.items():
            write(tmp_path / "bin" / name, f"#!/bin/sh\necho {major}\n").chmod(0o755)
        monkeypatch.setattr(toolchain, "toolkit_folders", lambda: [tmp_path / v for v in toolkits])
        monkeypatch.setattr(toolchain, "torch_cuda", lambda: torch_cuda)

    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("STITCH_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CXX", "NVCC_CCBIN"):
        monkeypatch.delenv(name, raising=False)
    return describe


@pytest.mark.parametrize(
    ("torch_cuda", "arch", "gcc", "chosen"),
    [
        ((13, 0), "sm_90", 13, ("13.0.1", "g++")),
        ((12, 8), "sm_90", 13, ("12.4.1", "g++")),
        (None, "sm_90", 13, ("12.4.1", "g++")),
        ((12, 8), "sm_120", 13, ("12.9.1", "g++")),
        ((12, 8), "sm_80", 15, ("12.4.1", "g++-13")),
        ((12, 8), "sm_100", 15, ("12.9.1", "g++-14")),
    ],
)
def test_the_first_pair_that_builds_for_the_gpu_is_chosen(machine, torch_cuda, arch, gcc, chosen):
    machine(torch_cuda, NEWEST_GCC, {"g++": gcc, "g++-14": 14, "g++-13": 13, "g++-12": 12})
    nvcc = choose(arch)
    assert (nvcc.version, nvcc.host.path.name) == chosen


@pytest.mark.parametrize(
    ("torch_cuda", "toolkit", "gcc", "arch", "told"),
    [
        ((12, 8), "12.4", 13, "sm_120", r"Unsupported gpu.*Run: conda create .* cuda-nvcc=12\.9$"),
        ((12, 8), "13.0", 13, "sm_80", r"is not for CUDA 12.*Run: conda create"),
        ((13, 2), "12.9", 13, "sm_80", r"pip install 'cuda-toolkit\[nvcc.*==13\.2\.\*'$"),
        ((13, 0), "13.0", 16, "sm_80", r"later than 15 are not supported\. .*install g\+\+-15$"),
        ((13, 0), "13.0", None, "sm_80", r"No C\+\+ compiler"),
    ],
)
def test_where_none_builds_the_cause_and_its_mend_are_named(
    machine, torch_cuda, toolkit, gcc, arch, told
):
    machine(torch_cuda, [toolkit], {"g++": gcc} if gcc else {})
    with pytest.raises(MissingToolError, match=told):
        choose(arch)


def test_the_toolkit_that_the_mend_for_cuda_12_installs_is_looked_for():
    prefix = toolchain._install_nvcc(12).partition("--prefix ")[2].split()[0]
    assert prefix in map(str, toolchain.toolkit_folders())


def test_the_users_own_choice_of_host_compiler_comes_first(machine, monkeypatch):
    machine((13, 0), ["13.0"], {"g++": 13, "mine": 11})
    monkeypatch.setenv("NVCC_CCBIN", "mine")
    assert choose().host.path.name == "mine"


def test_nvcc_builds_beside_the_declarations_of_a_new_glibc(tmp_path):
    """As glibc 2.41 and 2.43 make them, through its own macros."""
    write(
        tmp_path / "bits" / "mathcalls.h",
        """
        #include_next <bits/mathcalls.h>
        #if !__MATH_DECLARING_FLOATN
        #define __DECL_SIMD_rsqrt
        #define __DECL_SIMD_rsqrtf
        #define __DECL_SIMD_rsqrtl
        __MATHCALL_VEC (rsqrt,, (_Mdouble_ __x));
        __MATHCALL (sinpi,, (_Mdouble_ __x));
        __MATHCALL (cospi,, (_Mdouble_ __x));
        #endif
        """,
    )
    nvcc = toolchain.find_nvcc()

    def errors(*command):
        more = ["-isystem", tmp_path, "-c", toolchain.PROBE, "-o", tmp_path / "probe.o"]
        return subprocess.run([*command, *more], capture_output=True, text=True).stderr

    assert "exception specification" in errors(nvcc.path, "-ccbin", nvcc.host.path)
    assert errors(*nvcc.command) == ""
