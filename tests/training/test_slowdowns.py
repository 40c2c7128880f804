import random
import re

import pytest

from stitch_agents.llm.messages import Reply
from stitch_agents.training.data.slowdowns import slowed_down
from stitch_agents.training.own_code import restores
from stitch_agents.training.reward.checker import Checker

pytestmark = pytest.mark.xdist_group("training")


def unfused(code):
    return [slow for slow, _ in slowed_down(code, ["unfused"], random.Random(0))]


@pytest.mark.parametrize(
    ("formula", "passes"),
    [
        ("sin(x[i] * 0.5f) - y[i]", ["x[i] * 0.5f", "sin(out[i])", "out[i] - y[i]"]),
        ("(x[i] + y[i]) * 2.0f", ["x[i] + y[i]", "out[i] * 2.0f"]),
        ("relu(sin(x[i]) * cos(y[i]))", ["sin(x[i]) * cos(y[i])", "relu(out[i])"]),
        ("sin(x[i + 1])", []),
        ("x[i]", []),
        ("x[i] > 0.0f ? x[i] : sin(x[i])", []),
    ],
)
def test_a_chain_is_cut_into_its_operations(formula, passes):
    kernel = f"__global__ void k(float* out) {{\n  out[i] = {formula};\n}}\n\n"
    slow = "".join(unfused(kernel + "void f() {\n  launch_early(k, grid, out);\n}"))
    assert re.findall(r"out\[i\] = (.*);", slow) == passes
    assert re.findall(r"launch_early\((\w+)", slow) == re.findall(r"__global__ void (\w+)", slow)


def test_an_unfused_program_is_correct_and_the_known_reply_fuses_it(prepared, runner):
    example, checker = prepared.examples("train")[0], Checker(prepared, runner)
    (slow,) = unfused(example.reply)
    checked = checker.check(example, Reply(slow))
    assert checked.is_correct and slow.count("__global__") == 2
    code = example.reply.removeprefix("```cuda").removesuffix("```")
    fused, steps = checked.program.changed(checked.steps, code, blank=False)
    assert restores(checked.problem.program, fused, steps, code)
