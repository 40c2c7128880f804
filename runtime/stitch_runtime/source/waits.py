"""Finds kernels that start early, and may use a tensor before they wait: see include/launch.cuh.

Such a race shows only now and then, so no trial would be sure to catch it. The rule is strict
enough to decide from the text. The wait is a statement of the kernel itself, under no condition.
Before it, a tensor may be named only in `prefetch`, or in a lambda that is not yet called.
"""

import re
from collections.abc import Iterator

from stitch_runtime.source.definitions import Definition, Piece, cut, definitions, masked
from stitch_runtime.source.steps import arguments_at, kernel_lines

_EARLY = re.compile(r"(?:\b(launch_early)|::\s*launch)\s*\(\s*(\w*)")
_WAIT = re.compile(r"(?:stitch::)?wait_for_inputs\s*\(\s*\)\s*;")
_MAIN_LOOP = re.compile(r"\w[\w\s:<>,]*::\s*(?:template\s+)?run\b|(?:stitch::)?pack\s*<")
_LAMBDA = re.compile(r"(?:const\s+)?auto\s+(\w+)\s*=\s*\[[&=]?\].*\}\s*;", re.DOTALL)
_PREFETCH = re.compile(r"\bprefetch\s*\([^;{}]*\)\s*;")
_NUMBER = re.compile(r"\s*(?:(?:const|bool|float|double|int|long|unsigned|\w+_t)\s+)+\w+\s*")
_REMEDY = "Call wait_for_inputs() first, under no condition, or launch the kernel with <<<>>>."


def _fault(kernel: Definition, *, trusts_main_loops: bool) -> str | None:
    code = kernel.code
    head = re.search(rf"\b{kernel.name}\s*\(", code)
    assert head is not None
    spans, end = arguments_at(code, head.end(), len(code))
    parameters = (code[start:stop] for start, stop in spans)
    tensors = {re.sub(r"(?s).*\W", "", p.strip()) for p in parameters if not _NUMBER.fullmatch(p)}
    for statement in map(Piece, cut(code[code.find("{", end) + 1 : -1])):
        if _WAIT.fullmatch(statement.code):
            return None
        if trusts_main_loops and _MAIN_LOOP.match(statement.code):
            elements = re.findall(r"(\w+)\s*\[|[(,]\s*\*\s*(\w+)", statement.code)
            read = tensors.intersection(map("".join, elements))
            return f"uses {min(read)} before it waits" if read else None
        if named := _LAMBDA.fullmatch(statement.code):
            tensors.add(named[1])
            continue
        words = Piece(_PREFETCH.sub(";", statement.code)).words
        if used := words & tensors:
            return f"uses {min(used)} before it waits"
        if words & {"return", "goto"}:
            return "may return before it waits"
    return "never waits"


def races(text: str) -> Iterator[tuple[int, str]]:
    """The line of each, and what to tell its author."""
    code = masked(text)
    if not (launches := list(_EARLY.finditer(code))):
        return
    kernels = {piece.name: piece for piece in definitions(code) if piece.is_kernel}
    trusts_main_loops = not re.search(r"\bvoid\s+(?:run|pack)\s*\(", code)  # the headers' all wait
    for launch in launches:
        if launch[2] in kernels:
            if fault := _fault(kernels[launch[2]], trusts_main_loops=trusts_main_loops):
                line = kernel_lines(code).get(launch[2], 1)
                yield line, f"{launch[2]} starts early, and {fault}. {_REMEDY}"
        elif launch[1] and re.search(rf"\b{launch[2]}\s*[=,)]", code[: launch.start()]):
            line = code.count("\n", 0, launch.start()) + 1
            yield line, "launch_early must name a kernel itself, so that its wait can be checked."
