"""Scans the machine code of the wgmma kernels for a miscompile of ptxas 13.0.

Where wgmma's A operand stays in registers through a loop, as attention's queries do, ptxas may use
those registers for other values later in the loop: see `FragmentA::redefine`. No kernel of ours
computes that operand for the next iteration, so it comes from before the loop or from within it,
and never from both.
"""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

import stitch_runtime
from stitch_runtime.build import toolchain

pytestmark = pytest.mark.usefixtures("optimising_nvcc")

INCLUDE = Path(stitch_runtime.__file__).with_name("include")
INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(@!?U?P\d )?(\S+)(.*);")
WGMMA = re.compile(r" R\d+, R(\d+), gdesc")


def written(opcode, operands):
    """The registers that an instruction writes."""
    first = re.match(r" (?:U?P\w, )?R(\d+)", operands)
    if not first:
        return range(0)
    count = 4 if ".128" in opcode else 2 if re.search(r"\.64|\.WIDE|^CS2R$", opcode) else 1
    if shape := re.match(r"HGMMA\.64x(\d+)", opcode):
        count = int(shape[1]) // 2
    return range(int(first[1]), int(first[1]) + count)


def reachable(start, edges, stops=lambda _: False):
    found, pending = set(), list(edges[start])
    while pending:
        if (at := pending.pop()) not in found:
            found.add(at)
            pending += [] if stops(at) else edges[at]
    return found


def scan(sass):
    """For each wgmma of one kernel that has A in registers: those that a loop overwrites."""
    code, labels = [], {}
    for line in sass.splitlines():
        if match := INSTRUCTION.match(line):
            code.append(match.groups())
        elif line.endswith(":"):
            labels[line.strip()[:-1]] = len(code)
    after, before = defaultdict(list), defaultdict(list)
    for at, (predicate, opcode, operands) in enumerate(code):
        ends = opcode in ("BRA", "EXIT") and not predicate and "," not in operands
        targets = [] if ends or at + 1 == len(code) else [at + 1]
        targets += [labels[re.search(r"`\((.*)\)", operands)[1]]] if opcode[:3] == "BRA" else []
        for target in targets:
            after[at].append(target)
            before[target].append(at)
    writes = [written(opcode, operands) for _, opcode, operands in code]

    def is_overwritten(at, register):
        earlier = reachable(at, before, lambda i: register in writes[i] and not code[i][0])
        sources = {i for i in earlier if register in writes[i]}
        return bool(sources & (later := reachable(at, after)) and sources - later)

    return [
        [r for r in range(int(match[1]), int(match[1]) + 4) if is_overwritten(at, r)]
        for at, (_, opcode, operands) in enumerate(code)
        if opcode.startswith("HGMMA") and (match := WGMMA.match(operands))
    ]


# From attention in bfloat16 with heads of 64, without `redefine`: the weights land on the queries.
KNOWN_BAD = """
    /*0ec0*/ F2FP.BF16.F32.PACK_AB R92, R93, R92 ;
    /*0ed0*/ F2FP.BF16.F32.PACK_AB R94, R95, R94 ;
    /*0f00*/ F2FP.BF16.F32.PACK_AB R93, R21, R20 ;
    /*0f10*/ F2FP.BF16.F32.PACK_AB R95, R23, R22 ;
.L_x_16:
    /*15d0*/ HGMMA.64x64x16.F32.BF16 R24, R92, gdesc[UR20], RZ, !UPT ;
    /*1fb0*/ F2FP.BF16.F32.PACK_AB R92, R14, R13 ;
    /*2040*/ F2FP.BF16.F32.PACK_AB R94, R16, R15 ;
    /*2630*/ F2FP.BF16.F32.PACK_AB R93, R27, R26 ;
    /*2680*/ F2FP.BF16.F32.PACK_AB R95, R31, R30 ;
    /*2840*/ HGMMA.64x64x16.F32.BF16 R56, R92, gdesc[UR20], R56 ;
    /*28b0*/ @!P0 BRA `(.L_x_16) ;
"""


def test_the_scan_finds_an_operand_that_its_loop_overwrites():
    assert scan(KNOWN_BAD) == [[92, 93, 94, 95], []]


KERNELS = """
#include "attention/attention.cuh"
#include "gemm/gemm.cuh"
using namespace stitch;

#define KERNEL(name) \\
  template <class Tiles> __launch_bounds__(Tiles::threads, Tiles::blocks_per_sm) \\
  __global__ void name(const float* x, const void* b, float* out, int64_t m, int64_t n)
#define PROLOGUE \\
  [&](int64_t, int64_t row, int, int quad) { return load<4>(x + row * 128 + quad * 4); }
#define EPILOGUE \\
  [&](int64_t, int64_t row, int i, Vec<float, 4> four) { store(out + row * n + i * 4, four); }

KERNEL(attention) {
  const auto score = [](int64_t, int64_t, int, Vec<float, 4> four) { return four; };
  const auto reach = [&](int64_t, int) { return m; };
  Tiles::template run<4, 4>(m, m, n, b, b, PROLOGUE, reach, score, EPILOGUE);
}
KERNEL(gemm) { Tiles::template run<4>({1, m, n, Tiles::k_steps * 16}, b, PROLOGUE, EPILOGUE); }
"""
# Those that keep A through a loop.
CONFIGURATIONS = [
    *(
        f"attention<Attention<MmaPrecision::{precision}, Weights::{weights}, {head}, {head}>>"
        for precision, weights, heads in [
            ("split", "softmax", (32, 64)),
            ("split", "scores", (64,)),
            ("float16", "softmax", (64,)),
            ("bfloat16", "softmax", (64, 128)),
            ("bfloat16", "scores", (64,)),
        ]
        for head in heads
    ),
    *(
        f"gemm<SmallKGemm<MmaPrecision::{precision}, 64, {k}>>"
        for precision in ("split", "float16", "bfloat16")
        for k in (32, 128)
    ),
]


def test_no_loop_overwrites_its_wgmma_operand(tmp_path):
    places = (folder / "bin" / "nvdisasm" for folder in toolchain.toolkit_folders())
    if not (nvdisasm := next(filter(Path.exists, places), None)):
        pytest.skip("needs nvdisasm")
    source, cubin = tmp_path / "kernels.cu", tmp_path / "kernels.cubin"
    signature = "(const float*, const void*, float*, int64_t, int64_t);\n"
    source.write_text(
        KERNELS + "".join(f"template __global__ void {name}{signature}" for name in CONFIGURATIONS)
    )
    flags = ["-gencode=arch=compute_90a,code=sm_90a", "-std=c++17", "-cubin", f"-I{INCLUDE}"]
    subprocess.run([toolchain.find_nvcc().path, *flags, source, "-o", cubin], check=True)
    listing = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
    kernels = re.split(r"^\.text\.", listing, flags=re.MULTILINE)[1:]
    assert len(kernels) == len(CONFIGURATIONS)
    for kernel in kernels:
        found = scan(kernel)
        assert found and not any(found), kernel.partition(":")[0]


EPILOGUES = """
#include "gemm/tma_gemm.cuh"
using namespace stitch;
using T = bfloat16;
using Up = TmaGemm<T, T, Concatenated<768>, PingPong<128, 192>>;
using Down = TmaGemm<T, T, Concatenated<768>, Cooperative<192, 192>>;

#define KERNEL(Tiles, activation, ...)                                                    \\
  __launch_bounds__(Tiles::threads, 1) __global__ void run##Tiles(                        \\
      const __grid_constant__ Tiles::Operands operands, T* x, T* y, float* a, float* b) { \\
    Tiles::run(operands, __VA_ARGS__, [&](int64_t row, int i, Vec<float, 8> values) {     \\
      for (int j = 0; j < 8; ++j) values[j] = activation(values[j]);                      \\
      store(y + row * 768 + i * 8, values);                                               \\
    });                                                                                   \\
  }
KERNEL(Up, gelu_16bit, finish_layer_norm<768>(a, b), add_bias(x))
KERNEL(Down, , add_bias(y), add_residual(x), store_values(x), subtract_offset(x, y),
       take_statistics<Norm::layer>(a, 1), scale_columns(b))
"""


def test_the_largest_tiles_with_folded_norms_spill_nothing(tmp_path):
    """Shared memory leaves these kernels almost no L1, so spills can double their time."""
    (source := tmp_path / "kernels.cu").write_text(EPILOGUES)
    flags = ["-gencode=arch=compute_90a,code=sm_90a", "-std=c++17", "-cubin", f"-I{INCLUDE}"]
    command = [toolchain.find_nvcc().path, *flags, "-Xptxas=-v", source, "-o", tmp_path / "out"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0", "0"]
