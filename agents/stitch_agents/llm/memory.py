"""What was tried on which kind of bottleneck and GPU, in any project. This is a stored format."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from pathlib import Path

from stitch_agents.jobs.data_dir import data_folder, database
from stitch_agents.llm.records import Verdict

FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS tried (
  attempt TEXT PRIMARY KEY, card TEXT NOT NULL, bottleneck TEXT NOT NULL, operators TEXT NOT NULL,
  technique TEXT NOT NULL, verdict TEXT NOT NULL, speedup REAL
)"""


@dataclass(frozen=True)
class Lesson:
    gpu: str
    bottleneck: str
    """Such as "memory" or "latency". Empty where nothing was profiled."""
    operators: str
    """Their names alone: no code or shape is kept."""
    technique: str
    verdict: Verdict
    speedup: float | None
    """Of the whole program, over the one that it was made from."""


class Memory:
    def __init__(self, path: Path | None = None) -> None:
        self._path = path or data_folder() / "memory.db"

    def remember(self, attempt: str, lesson: Lesson) -> None:
        with database(self._path, FORMAT, _SCHEMA) as connection:
            row = (attempt, *astuple(lesson))
            connection.execute("INSERT OR IGNORE INTO tried VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def recall(
        self, gpu: str, bottlenecks: Collection[str], operators: Collection[str], count: int = 8
    ) -> list[str]:
        """A sentence for each of the techniques that were tried on the most similar problems."""
        with database(self._path, FORMAT, _SCHEMA) as connection:
            rows = connection.execute(
                """SELECT card, bottleneck, operators, technique, count(*), sum(verdict = 'kept'),
                     sum(verdict IN ('wrong', 'unbuilt', 'refused')), max(speedup)
                   FROM tried GROUP BY 1, 2, 3, 4 ORDER BY max(rowid) DESC LIMIT 5000"""
            ).fetchall()
        ranked = []
        for seen_on, bottleneck, names, technique, tries, kept, failed, speedup in rows:
            shared = set(names.split()) & set(operators)
            likeness = len(shared) / max(len(names.split()), 1) + (bottleneck in bottlenecks)
            if likeness:
                kind = f" ({bottleneck}-bound)" if bottleneck else ""
                measured = f"at best {speedup:.2f}x" if speedup else "never timed"
                sentence = (
                    f"{names or 'A kernel'}{kind} on {seen_on}: {technique}. "
                    f"Tried {tries}, failed {failed}, kept {kept}; {measured}."
                )
                ranked.append((likeness + (seen_on == gpu) + bool(speedup) / 2, sentence))
        return [sentence for _, sentence in sorted(ranked, key=lambda entry: -entry[0])[:count]]
