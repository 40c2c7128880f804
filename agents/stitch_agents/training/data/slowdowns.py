"""Makes correct CUDA slower, in the ways that people and models do."""

import ast
import random
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import pairwise

from stitch_agents.training.recipe import Slowdown

_LAUNCH = r"(?m)^  (?:launch_early\(|\w+<<<)[^;]*;"
_POINTWISE = re.compile(
    r"__global__ void (?P<name>\w+)(?P<head>\([^{}]*\{[^{}]*\n  )(?P<out>\w+\[\w+\]) = "
    r"(?P<formula>[^;\n]*);\n\}\n\n"
)


def _operands(node: ast.AST) -> list[ast.AST]:
    """Those that are operations themselves."""
    return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.Call | ast.BinOp)]


def _passes(formula: str, out: str) -> list[str]:
    """A chain's operations, each of which finds the result of the last in `out`."""
    try:  # it is Python too, but for the suffix of its numbers
        node: ast.AST = ast.parse(re.sub(r"(?<=\d)f\b", "0", formula), mode="eval")
    except SyntaxError:
        return [formula]
    spans = []
    while len(inner := _operands(node)) == 1:
        node = inner[0]
        assert isinstance(node, ast.expr)
        spans.append((node.col_offset, node.end_col_offset))
    passes = [
        formula[start:inner_start] + out + formula[inner_end:end]
        for (start, end), (inner_start, inner_end) in pairwise(spans)
    ]
    passes += [formula[slice(*span)] for span in spans[-1:]]
    return [re.sub(rf"(?<!\w)\({re.escape(out)}\)", out, each) for each in reversed(passes)]


def _unfused(code: str) -> str:
    """A kernel for each operation of a pointwise chain."""
    if not (kernel := _POINTWISE.search(code)):
        return code
    name, head, out, formula = kernel.groups()
    if len(formulas := _passes(formula, out)) < 2:
        return code
    passes = {f"{name}_{number}": each for number, each in enumerate(formulas, 1)}
    kernels = (
        f"__global__ void {own}{head}{out} = {each};\n}}\n\n" for own, each in passes.items()
    )

    def launches(launch: re.Match[str]) -> str:
        is_its = name in re.findall(r"\w+", launch[0])
        return "\n".join(launch[0].replace(name, own) for own in passes) if is_its else launch[0]

    return (
        code[: kernel.start()] + "".join(kernels) + re.sub(_LAUNCH, launches, code[kernel.end() :])
    )


_KINDS: dict[Slowdown, tuple[Callable[[str], str], str]] = {
    "twice": (partial(re.sub, _LAUNCH, r"\g<0>\n\g<0>"), "The kernel runs twice. Launch it once."),
    "wait": (
        partial(re.sub, _LAUNCH, r"\g<0>\n  cudaStreamSynchronize(at.stream);"),
        "The host waits for the GPU. Leave the order to the stream.",
    ),
    "memset": (
        partial(
            re.sub,
            r"(?m)^  launch_early\([^;]*?\},\s+(\w+)\.data",
            r"  cudaMemsetAsync(\1.data, 0, \1.numel() * sizeof(*\1.data), at.stream);\n\g<0>",
        ),
        "The result is cleared, though the kernel writes all of it. Write it once.",
    ),
    "few-threads": (
        partial(re.sub, r"(?<=THREADS_PER_ROW = )\d\d+", "2"),
        "Too few threads share a row, so loads are not coalesced. Give each row a warp or more.",
    ),
    "unfused": (_unfused, "Each kernel passes its result to the next through memory. Fuse them."),
}
"""Each with the advice that the Verifier's model should give."""


def slowed_down(
    code: str, kinds: Collection[Slowdown], draw: random.Random
) -> Iterator[tuple[str, str]]:
    """One for each kind that fits, with its advice, in a random order. Some may be no slower."""
    chosen = [each for kind, each in _KINDS.items() if kind in kinds]
    for change, advice in draw.sample(chosen, len(chosen)):
        if (slow := change(code)) != code:
            yield slow, advice
