"""Seeds the mistakes that people and models make into correct CUDA."""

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


def with_a_fault(code: str, draw: random.Random) -> Iterator[str]:
    """One for each kind that fits, in a random order. Some may turn out to do no harm."""
    for pattern, replacement in draw.sample(_FAULTS, len(_FAULTS)):
        if places := list(re.finditer(pattern, masked(code))):
            found = draw.choice(places)
            yield code[: found.start()] + found.expand(replacement) + code[found.end() :]
