"""Seeds the mistakes that people and models make into correct CUDA: wrong code, and slow code."""

import random
import re
from collections.abc import Iterator

from stitch_runtime.source.definitions import masked

_FAULTS = (
    # Wrong arithmetic.
    (r"(?<=[\])] )\+(?= )", "-"),
    (r"(?<=[\])] )-(?= )", "+"),
    (r"(?<=[\])] )\*(?= )", "+"),
    (r"(?<![\w.])(?=\d+\.\d+f)", "1"),
    (r"\b(?:tanh|sigmoid|relu|fabs|cos|exp|erf)(?=\()", "sin"),
    (r"\b(?:sin|rsqrt|sqrt)(?=\()", "fabs"),
    (r"\bMax\b", "Min"),
    (r"\+=", "="),
    # Wrong bounds, indices and launches.
    (r"(?<=[\w)])(?=\) return;)", " - 8"),
    (r"\bthread_index\(\)", "threadIdx.x"),
    (r"(?<=\.data, )(\w+\.data), (\w+\.data)", r"\2, \1"),
    (r"\bblocks_for\((?:[^()]|\(\))*\)", "1"),
    (r"(?<== )0(?=; \w+ <)", "1"),
    (r"__syncthreads\(\);", ""),
    # Code that does not build.
    (r"(?<=[\])]);(?=\n)", ""),
    (r"(?<=\w)\.data\b", ""),
    (r"\bconst (?:int64_t|int|auto) (?=\w+ =)", ""),
    (r"\bat\.stream\b", "stream"),
)
_LAUNCH = r"(?:launch_early\(|\w+<<<)[^;]*;"
_SLOWDOWNS = (
    (rf"(?m)^  {_LAUNCH}", r"\g<0>\n\g<0>", "The kernel runs twice. Launch it once."),
    (
        rf"(?m)^  {_LAUNCH}",
        r"\g<0>\n  cudaStreamSynchronize(at.stream);",
        "The host waits for the GPU. Leave the order to the stream.",
    ),
    (
        r"(?m)^  launch_early\([^;]*?\},\s+(\w+)\.data",
        r"  cudaMemsetAsync(\1.data, 0, \1.numel() * sizeof(*\1.data), at.stream);\n\g<0>",
        "The result is cleared, though the kernel writes all of it. Write it once.",
    ),
    (
        r"(?<=THREADS_PER_ROW = )\d\d+",
        "2",
        "Too few threads share a row, so loads are not coalesced. Give each row a warp or more.",
    ),
)
"""Each with the advice that the Verifier's model should give."""


def with_a_fault(code: str, draw: random.Random) -> Iterator[str]:
    """One for each kind that fits, in a random order. Some may turn out to do no harm."""
    for pattern, replacement in draw.sample(_FAULTS, len(_FAULTS)):
        if places := list(re.finditer(pattern, masked(code))):
            found = draw.choice(places)
            yield code[: found.start()] + found.expand(replacement) + code[found.end() :]


def slowed_down(code: str, draw: random.Random) -> Iterator[tuple[str, str]]:
    """Likewise, each with its advice. Some may turn out wrong, or no slower."""
    for pattern, replacement, advice in draw.sample(_SLOWDOWNS, len(_SLOWDOWNS)):
        if (slow := re.sub(pattern, replacement, code)) != code:
            yield slow, advice
