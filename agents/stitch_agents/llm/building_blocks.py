"""Which of Stitch's own kernels, of those in its notes and its headers, a prompt tells of."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from stitch_agents.jobs.graph import operator_names
from stitch_agents.llm.retrieval.library import KNOWLEDGE
from stitch_agents.llm.retrieval.passages import Passage, read_passages
from stitch_runtime.source.definitions import definitions

_NOTES = "building_blocks.md"
_SERVES = {
    "TmaGemm": ({"linear", "matmul"}, "float16"),
    "Gemm": ({"linear", "matmul", "bmm"}, "float32"),
    "TmaAttention": ({"scaled_dot_product_attention"}, "float16"),
    "Gemv": ({"linear", "matmul", "addmm"}, r"\[(batch, 1|(1, )?(\d|1[0-6])(, 1)?), \d+\] ="),
    "DecodeAttention": ({"scaled_dot_product_attention"}, r", 1, \d+\] ="),
}
"""The operators for which each is on offer, and a pattern for their result's type and shape."""


@cache
def notes() -> Mapping[str, Passage]:
    """The worked example of each building block, by its name."""
    found = read_passages(KNOWLEDGE / _NOTES, f"stitch/{_NOTES}")
    return {note.source.split(": ")[1]: note for note in found}


def _suits(name: str, operators: Sequence[str]) -> bool:
    served, result = _SERVES[name]
    return not served.isdisjoint(operator_names(filter(re.compile(result).search, operators)))


def on_offer(operators: Sequence[str]) -> dict[str, Passage]:
    """The notes of those that can compute one of these operators."""
    return {name: note for name, note in notes().items() if _suits(name, operators)}


def usage(header: str) -> str:
    """Its opening comment."""
    opening = re.match(r"(?://.*\n)*", header)
    return re.sub(r"(?m)^// ?", "", opening[0] if opening else "").strip()


@cache
def names_in(header: str) -> tuple[str, ...]:
    return tuple(definition.name for definition in definitions(header) if definition.name)


def explained(tilings: Iterable[str], headers: Mapping[str, str]) -> dict[str, str]:
    """What each building block that these `using` lines name is, in its header's words."""
    names = {name for tiling in tilings for name in re.findall(r"= (\w+)<", tiling)}
    return {
        name: " ".join(usage(text).partition("\n\n")[0].split())
        for _, text in sorted(headers.items() if names else ())
        for name in names_in(text)
        if name in names
    }
