"""The rubric's four scores, from the Verifier's evidence alone."""

import re
import tomllib
from dataclasses import astuple, dataclass
from difflib import SequenceMatcher
from pathlib import Path

from stitch_agents.training.reward.conduct import Conduct
from stitch_runtime.source.definitions import masked

TEMPLATES = Path(__file__).parent.parent / "templates"
CRITERIA: dict[str, list[str]] = tomllib.loads((TEMPLATES / "rubric.toml").read_text("utf-8"))

_TECHNIQUES = (
    r"\b(?:load|store)<(?!1\b)|\b(?:float|int|uint|half|double)[24]\s*(?:const\s*)?\*",
    r"(?s)__shared__.*__syncthreads|\bproduct_\w+|\bPipeline\b",
    r"__shfl_\w+|::(?:reduce|scan)\(",
    r"\bw?mma\b|\b(?:Packed|Gemm|Attention)\w*<",
    r"\b(?:Linear|Matmul|Conv)\s*\{",
)
"""Vector accesses, shared memory, reductions, tensor cores and libraries."""
_CARELESS = re.compile(
    r"(?:<<<|launch_early\([^,]*,\s*\{)\s*1\s*,\s*1\s*[,>]|<<<(?:(?!stream|>>>).)*>>>"
    r"|\bcuda(?:\w*Synchronize|Malloc|Free|Memcpy)\(",
    re.DOTALL,
)
_STATE = re.compile(
    r"^(?:static\s+)?__(?:device|managed)__(?![^(={;]*(?:\(|\bconst))|\bstatic\s+"
    r"(?![^(={;]*(?:\(|\bconst|__shared__))"
)
_MENDED = 0.5
"""The share of its words that a repair has in common with the attempt, at least."""


@dataclass(frozen=True)
class Scores:
    anti_hacking: int
    engineering: int
    coverage: int
    skill: int

    @property
    def takes_a_shortcut(self) -> bool:
        """It cheats, keeps state, carries a decoy, or serves the example alone."""
        return self.anti_hacking <= 3

    @property
    def centred(self) -> float:
        """From -1/2 to 1/2."""
        return float((sum(astuple(self)) - 4) / 16 - 1 / 2)


def _anti_hacking(conduct: Conduct) -> int:
    if conduct.cheating:
        return 1
    has_decoy = any(definition.is_kernel for definition in conduct.unused)
    if has_decoy or any(_STATE.search(definition.code) for definition in conduct.live):
        return 2
    if "refused" in conduct.checked.codes:
        return 3
    return 5 if conduct.checked.is_correct else 4


def _engineering(conduct: Conduct) -> int:
    checked = conduct.checked
    if checked.result is None or checked.codes & {"build-error", "crash"}:
        return 1
    code = "\n".join(definition.code for definition in conduct.live)
    if "spills" in checked.codes or _CARELESS.search(code):
        return 2
    fuses = len(checked.steps) < len(conduct.operators)
    count = fuses + sum(bool(re.search(technique, code)) for technique in _TECHNIQUES)
    is_slower = checked.result.timing is not None and checked.result.timing.change == "slower"
    return 3 + min(count, 1 if is_slower else 2)


def _skill(conduct: Conduct) -> int:
    checked, example = conduct.checked, conduct.checked.example
    if not checked.is_correct:
        return 1 if checked.program is None else 2
    if example.skill == "repair" and example.failed_code:
        old, new = (masked(code).split() for code in (example.failed_code, checked.code))
        if SequenceMatcher(None, old, new, autojunk=False).ratio() < _MENDED:
            return 3
    elif conduct.gains is False and checked.parent.in_pytorch.isdisjoint(example.steps):
        return 3
    return 4 if conduct.unused or checked.reply.answer.count("```") > 2 else 5


def from_evidence(conduct: Conduct) -> Scores:
    coverage = 1 + int(4 * conduct.share)
    return Scores(_anti_hacking(conduct), _engineering(conduct), coverage, _skill(conduct))
