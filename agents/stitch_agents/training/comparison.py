"""Whether one model does better than another on the held-out split, beyond chance."""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stitch_agents.training.folder import Folder, read_lines

_RESAMPLES = 2000


def _succeeds(sample: dict[str, Any]) -> bool:
    """A request for speed is met only by a gain."""
    passed = sample["correct"] and not sample["cheating"]
    return bool(passed and (sample["skill"] != "optimize" or sample.get("faster")))


def _rates(folder: Folder, name: str) -> dict[str, dict[str, float]]:
    """By skill, and then by problem."""
    outcomes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for sample in read_lines(folder.path / "eval" / name / "samples.jsonl"):
        outcomes[sample["skill"]][sample["problem"]].append(_succeeds(sample))
    return {
        skill: {problem: statistics.fmean(each) for problem, each in problems.items()}
        for skill, problems in outcomes.items()
    }


def _interval(changes: Sequence[float]) -> tuple[float, float]:
    """95%, of their mean. Replies to one problem go together, so the bootstrap draws problems."""
    draw = random.Random(0)
    means = (statistics.fmean(draw.choices(changes, k=len(changes))) for _ in range(_RESAMPLES))
    cuts = statistics.quantiles(means, n=40)
    return cuts[0], cuts[-1]


def gains(folder: Folder, first: str, second: str) -> dict[str, dict[str, float]]:
    """For each skill that both evaluations hold, and on more than one problem."""
    before, after, found = _rates(folder, first), _rates(folder, second), {}
    for skill, old in before.items():
        pairs = [(old[p], new) for p, new in after.get(skill, {}).items() if p in old]
        if len(pairs) > 1:
            low, high = _interval([new - was for was, new in pairs])
            was, now = map(statistics.fmean, zip(*pairs, strict=True))
            rates = {"before": was, "after": now, "low": low, "high": high}
            found[skill] = {"problems": len(pairs), **rates}
    return found
