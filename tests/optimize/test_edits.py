"""What a reply can and cannot do to a program's text."""

import ast
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from helpers import stitch
from stitch_agents.coder.edits import python_text, screen
from stitch_agents.coder.edits.handwritten import Handwritten
from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.language_model import coder_prompt, read_code
from stitch_agents.coder.tasks import Candidate, Lead
from stitch_agents.jobs import Result, Status
from stitch_agents.jobs.graph import Graph
from stitch_agents.llm import prompts
from stitch_agents.llm.records import Task
from stitch_agents.planner.task_list import planner_prompt
from stitch_agents.worker.describing import graph_of
from stitch_runtime.source.definitions import definitions, joined
from stitch_runtime.source.steps import name_at

GENERATED = """\
#include "stitch_0/stitch.cuh"

using namespace stitch;

// a, b
__global__ void twice(const float* x, float* out) { out[0] = x[0] * 2; }  // "}"

void launch_twice(const Launch& at, In<float> x, Out<float> out) {
  twice<<<1, 1, 0, at.stream>>>(x.data, out.data);
}

template <int N>
__global__ void __launch_bounds__(32) fold(const float* w, float* out) { out[0] = w[N]; }

void launch_fold(const Launch& at, In<float> w, Out<float> out) { fold<1><<<1, 1>>>(); }

void stitch::define(Program& p) {
  auto x = p.input<float>("x", {4});

  // m.py:1
  auto a = p.temp<float>("a", {4});
  p.step("a", "m.py:1", launch_twice, x, a);

  // m.py:2
  auto b = p.temp<float>("b", {4});
  p.step("b", "m.py:2", launch_twice, a, b);

  // m.py:3
  auto w = p.weight<float>("w", {4, 4});
  auto folded = p.prepared<float>("w@folded", {4, 4});
  p.prepare("w@folded", "m.py:3", launch_fold, w, folded);
  auto c = p.output<float>("c", {4});
  p.step("c", "m.py:3", Linear{}, b, folded, c, {.activation = ReLU});
}
"""
OWN = """\
SOURCE = '''
__device__ float bend(float v) { return v * 2; }
__global__ void slow(const float* x, float* out, int n) { out[0] = bend(x[0]); }
__global__ void other(float* out) {}
torch::Tensor run(torch::Tensor x) {
  auto out = torch::empty_like(x);
  slow<<<1, 1>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
  return out;
}
'''
extension = load_inline("é", "torch::Tensor run(torch::Tensor);", SOURCE)
"""
KERNEL = "__global__ void k(const float* x, float* out) {}\n"
LAUNCHER = "void launch_k(const Launch& at, In<float> x, Out<float> out) { k<<<1, 1>>>(); }\n"


def define(*statements):
    return "void stitch::define(Program& p) {\n" + "\n".join(statements) + "\n}"


def rewrite(ids, code, blank=False):
    before = Stitched({"m.cu": GENERATED, "m.py": "RECORD = {}"}, "m.py", "m.cu")
    program, steps = before.rewritten(ids, code, blank)
    assert program.files["m.py"] == "RECORD = {}"
    return program.files["m.cu"], steps


def rewrite_own(code):
    return Handwritten.of({"own.py": OWN}).rewritten(["slow"], code)


@given(st.text("ab {}();=#\n/*\"'\\<>,", max_size=60))
def test_any_text_is_cut_without_loss_and_is_applied_or_refused(text):
    assert joined(definitions(text)) == text
    name_at(f"{GENERATED}{text}", 35)
    for code in (text, f"{KERNEL}{define(text)}", f"void launch_twice() {{{text}"):
        with suppress(RefusedError):
            assert "stitch::define" in rewrite(["a"], code)[0]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("out[0] = x[0]", "twice"),
        ("twice<<<", "launch_twice"),
        ("template", "fold"),
        ("// m.py:2", "b"),
        ("p.prepare(", "c"),
        ("#include", None),
        ("stitch::define", None),
    ],
)
def test_a_line_names_its_kernel_or_step(words, name):
    line = next(n for n, text in enumerate(GENERATED.split("\n"), 1) if words in text)
    assert name_at(GENERATED, line) == name


def test_a_definition_replaces_its_namesake_and_its_helper_comes_first():
    code = "__device__ float two() { return 2; }\n__global__ void twice() { two(); }"
    text, steps = rewrite(["a"], f"#include <cub/cub.cuh>\nusing namespace stitch;\n{code}")
    assert steps == ("a",) and "x[0] * 2" not in text and text.count("using namespace") == 1
    order = [
        "stitch.cuh",
        "<cub/cub.cuh>",
        "float two",
        "// a, b",
        "void twice",
        "void launch_twice",
    ]
    assert sorted(order, key=text.index) == order


def test_fusing_steps_removes_what_only_they_used():
    code = KERNEL + LAUNCHER + define('p.step("a", "m.py:1", launch_k, x, b);')
    text, steps = rewrite(["a", "b"], code)
    assert steps == ("a",) and "twice" not in text and "auto a " not in text
    assert text.index("auto b") < text.index('p.step("a"') < text.index("auto w")


def test_a_replaced_step_loses_its_preparation_and_may_gain_a_step():
    statements = (
        'auto part = p.temp<float>("c:part", {4});',
        'p.step("c:part", "m.py:3", launch_k, b, part);',
        'p.step("c", "m.py:3", Linear{}, part, w, c);',
    )
    text, steps = rewrite(
        ["c"], f'#include "library/matmul.cuh"\n{KERNEL}{LAUNCHER}{define(*statements)}'
    )
    assert steps == ("c:part", "c") and "fold" not in text and 'p.weight<float>("w"' in text
    assert '#include "stitch_0/library/matmul.cuh"' in text


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ('#include "/etc/passwd"', "Only system and support"),
        ('#/**/ include "../../.env"', "Only system and support"),
        ("#include <../../home/me/.netrc>", "Only system and support"),
        ('#define FILE "/etc/passwd"\n#include FILE', "Only system and support"),
        ('#line 1 "/etc/passwd"', "#line"),
        ("__global__ void twice() {\n#ifdef STITCH_HOST\n#endif\n}", "#ifdef"),
        ("#define CLOSE }", "#define CLOSE"),
        ("__global__ void twice() { %> void f() <% }", "%>"),
        ('void twice(__device__ int x) { asm("syscall"); }', "Inline assembly"),
        ("#define JOIN(a, b) a##b", "##"),
        ('void launch_twice() { asm("syscall"); }', "Inline assembly"),
        ('__host__ __device__ void twice() { asm("syscall"); }', "Inline assembly"),
        ("#define __device__\n__device__ void twice() {}", "#define __device__"),
        ("namespace stitch { void twice() {} }", "outside any namespace"),
        ("__global__ void twice() {", "braces"),
        (KERNEL, "replaces none"),
        ("void twice() {}\nvoid launch_fold() {}", "launch_fold belongs to code outside"),
        (define('p.step("b", "m.py:2", launch_twice, x, b);'), "b is outside this task"),
        (define('p.external("a", "m.py:1", {x}, {a});'), "PyTorch"),
        (define(*['p.step("a", "m.py:1", launch_twice, x, a);'] * 2), "an id of its own"),
    ],
)
def test_a_reply_that_reaches_beyond_its_task_is_refused(code, words):
    with pytest.raises(RefusedError, match=words):
        rewrite(["a"], code)


def test_from_scratch_the_compilers_code_cannot_be_borrowed():
    with pytest.raises(RefusedError, match="launch_twice without defining"):
        rewrite(["a"], define('p.step("a", "m.py:1", launch_twice, x, a);'), blank=True)


def test_only_what_launching_needs_may_be_linked():
    fine = ["cudaLaunchKernel", "__cudaRegisterFunction", "expf", "operator new(unsigned long)"]
    foreign = ["PyRun_SimpleString", "at::_ops::mm::call()", "dlsym", "fopen", "getenv", "socket"]
    assert screen.foreign_symbols([*fine, *foreign], on_host=False) == foreign


def test_the_users_own_kernel_is_replaced_inside_its_string():
    program, steps = rewrite_own(r"""
#define THREADS 256
__global__ void fast(const float* x, float* out, int n) { /* \n ''' */ out[threadIdx.x] = 0; }
torch::Tensor run(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const int count = x.numel();
  dim3 blocks((count + THREADS - 1) / THREADS);
  fast<<<blocks, THREADS>>>(x.data_ptr<float>(), out.data_ptr<float>(), count);
  return out;
}""")
    text = program.text_of(program.sources[0])
    assert steps == ("fast",) and "slow" not in text and "other" in text and r"\n '''" in text
    assert program.files["own.py"].endswith(OWN[OWN.index("\nextension") :])


@pytest.mark.parametrize(
    "line",
    [
        "return at::native::softmax(x, 1);",
        "return x.softmax(1);",
        "torch::DisableRecordFunctionGuard guard;",
        'py::exec("0");',
        '{ int dlsym = 0; } auto find = dlsym; find(0, "");',
        'PyRun_SimpleString("0");',
    ],
)
def test_the_users_host_code_cannot_be_made_to_call_anything_new(line):
    with pytest.raises(RefusedError, match="may only size and launch"):
        rewrite_own(f"torch::Tensor run(torch::Tensor x) {{ {line} slow<<<1, 1>>>(0, 0, 0); }}")


def test_a_kernel_cannot_smuggle_a_word_into_the_users_host_code():
    with pytest.raises(RefusedError, match="macros"):
        rewrite_own("__global__ void slow() {\n#define empty_like native::relu\n}")
    run = "torch::Tensor run(torch::Tensor x) {{ {} slow<<<1, 1>>>(); }}"
    first, _ = rewrite_own("__global__ void slow() { int dlsym; }" + run.format("int native = 0;"))
    for line in ("dlsym(0, 0);", "torch::native::run(x);"):
        with pytest.raises(RefusedError, match="may only size and launch"):
            first.rewritten(["slow"], run.format(line))


@given(st.text("\"'\\\n\r\0é)#a", max_size=12))
def test_no_text_can_break_out_of_a_python_string(text):
    before = 'first = "é"; source = "old"  # kept\nlast = 1\n'
    after = python_text.with_literal(before, ast.parse(before).body[1].value, text)
    assert [ast.literal_eval(s.value) for s in ast.parse(after).body] == ["é", text, 1]


def test_the_last_block_of_cuda_is_the_answer():
    draft, final = (f"```cuda\n__global__ void {name}() {{}}\n```" for name in ("draft", "final"))
    assert "draft" not in read_code(f"{draft}\nBetter:\n{final}\n```python\n'__global__'\n```")
    assert "final" in read_code(f"{final}\n```cpp\n{define()}\n```")
    with pytest.raises(RefusedError, match="cut short"):
        read_code(f"{draft}\n```cuda\n__global__ void fin", is_cut_short=True)


class Deep(nn.Module):
    def __init__(self, depth):
        super().__init__()
        parts = [
            (nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()) for _ in range(depth)
        ]
        self.layers = nn.Sequential(*(part for layer in parts for part in layer))

    def forward(self, x):
        return self.layers(x).flatten(1).softmax(1)


def deep_program(folder, depth):
    made = stitch(folder, Deep(depth), torch.rand(2, 8, 8, 8))
    files = {path.name: path.read_text() for path in (made.cuda, made.wrapper)}
    return Stitched(files, made.wrapper.name, made.cuda.name), graph_of(made.plan.captured, Graph())


def test_every_generated_step_can_be_shown_and_put_back(tmp_path):
    program, graph = deep_program(tmp_path, 2)
    units = program.units(graph)
    assert "conv2d(x, layers.0.weight" in str([unit.operators for unit in units])
    for unit in units:
        again, steps = program.rewritten([unit.id], program.excerpt([unit.id], graph).code)
        assert steps == (unit.id,) and again.is_like(program)


def test_prompts_do_not_grow_with_the_models_depth(tmp_path):
    def lengths(depth):
        program, graph = deep_program(tmp_path / str(depth), depth)
        problem, units = prompts.Problem("", graph), program.units(graph)
        lead = Lead(Candidate("start", program, Result(Status.CORRECT)), (units[3].id,))
        coder = coder_prompt(problem, Task("Tune it", lead.steps), lead)
        return len(coder.user), len(planner_prompt(problem, units, costs={}).user)

    (small_coder, _), (coder, planner) = lengths(2), lengths(67)
    assert coder < small_coder + 100 and planner < 20_000
