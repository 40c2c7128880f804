"""The index of the user's documents, and the search of it and of Stitch's own notes.

Words are matched by SQLite's FTS5. A folder that was indexed with an embedding model is searched
by meaning too, and the rankings are merged. The index is a stored format.
"""

import math
import operator
import re
import sqlite3
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from stitch_agents.jobs import Finding, JobError, Status
from stitch_agents.jobs.data_dir import data_folder, database
from stitch_agents.jobs.files import project_files
from stitch_agents.llm.messages import EndpointError
from stitch_agents.llm.retrieval.passages import SUFFIXES, Passage, read_passages

FORMAT = 1
KNOWLEDGE = Path(__file__).with_name("knowledge")
_SCHEMA = """CREATE VIRTUAL TABLE IF NOT EXISTS passages USING fts5(
  source, text, folder UNINDEXED, model UNINDEXED, vector UNINDEXED, tokenize = 'porter unicode61'
)"""
_INSERT = "INSERT INTO passages VALUES (?, ?, ?, ?, ?)"
_DEPTH = 10
_BATCH = 32
_COMMON = re.compile("the|and|for|are|its|with|from|that|this|not|was|has|have|takes|against")

Embed = Callable[[str, Sequence[str]], list[list[float]]]
"""From a model's name and texts, to a vector for each."""


def _unit(vector: Sequence[float]) -> "array[float]":
    length = math.hypot(*vector) or 1
    return array("f", (value / length for value in vector))


def _by_words(connection: sqlite3.Connection, query: str) -> list[Passage]:
    words = dict.fromkeys(re.findall(r"[^\W\d_][^\W_]{2,}", query.lower()))
    wanted = " OR ".join([f'"{word}"' for word in words if not _COMMON.fullmatch(word)][:64])
    rows = connection.execute(
        "SELECT source, text FROM passages WHERE passages MATCH ? ORDER BY bm25(passages, 3, 1) "
        f"LIMIT {_DEPTH}",
        [wanted or '""'],
    )
    return [Passage(*row) for row in rows]


def _merged(rankings: Iterable[Sequence[Passage]]) -> list[Passage]:
    """By reciprocal rank, since the scores of different searches cannot be compared."""
    scores: Counter[Passage] = Counter()
    for ranking in rankings:
        scores.update({passage: 1000 // (5 + rank) for rank, passage in enumerate(ranking)})
    return [passage for passage, _ in scores.most_common()]


class Library:
    def __init__(self, path: Path | None = None, embed: Embed | None = None) -> None:
        self._path, self._embed = path or data_folder() / "documents.db", embed

    def add(self, folder: Path, model: str | None = None) -> int:
        """Takes the place of what the index has of this folder. Gives the number of passages."""
        files = sorted(project_files(folder, lambda name: name.lower().endswith(SUFFIXES)))
        try:
            names = {path: path.relative_to(folder.parent).as_posix() for path in files}
            passages = [p for path in files for p in read_passages(path, names[path])]
        except OSError as error:
            message = f"{error.filename} cannot be read: {error.strerror}."
            raise JobError.of(Status.BAD_INPUT, "cannot-read", message) from error
        if not passages:
            message = f"There is no text to index in {folder}. Stitch reads {' '.join(SUFFIXES)}."
            raise JobError.of(Status.BAD_INPUT, "no-documents", message)
        vectors: list[bytes | None] = [] if model else [None] * len(passages)
        while model and self._embed and len(vectors) < len(passages):
            batch = passages[len(vectors) :][:_BATCH]
            made = self._embed(model, [f"{passage.source}\n{passage.text}" for passage in batch])
            vectors += (_unit(vector).tobytes() for vector in made)
        with database(self._path, FORMAT, _SCHEMA) as connection:
            connection.execute("DELETE FROM passages WHERE folder = ?", [str(folder)])
            rows = zip(passages, vectors, strict=True)
            connection.executemany(
                _INSERT, ((p.source, p.text, str(folder), model, v) for p, v in rows)
            )
        return len(passages)

    def forget(self, folder: Path) -> None:
        with database(self._path, FORMAT, _SCHEMA) as connection:
            if not connection.execute(
                "DELETE FROM passages WHERE folder = ?", [str(folder)]
            ).rowcount:
                raise JobError.of(Status.BAD_INPUT, "no-documents", f"{folder} is not indexed.")

    def folders(self) -> dict[str, int]:
        with database(self._path, FORMAT, _SCHEMA) as connection:
            return dict(connection.execute("SELECT folder, count(*) FROM passages GROUP BY 1"))

    def _by_meaning(self, connection: sqlite3.Connection, model: str, query: str) -> list[Passage]:
        if self._embed is None:
            return []
        wanted = _unit(self._embed(model, [query[:1000]])[0])
        rows = connection.execute(
            "SELECT source, text, vector FROM passages WHERE model = ?", [model]
        )
        ranked = sorted(rows, key=lambda row: -sum(map(operator.mul, wanted, array("f", row[2]))))
        return [Passage(source, text) for source, text, _ in ranked[:_DEPTH]]

    def search(self, query: str, count: int = 3) -> tuple[list[Passage], list[Finding]]:
        """The best passages, and why any part of the index could not be searched."""
        rankings, problems = [], []
        try:
            if self._path.exists():
                with database(self._path, FORMAT, _SCHEMA) as connection:
                    rankings.append(_by_words(connection, query))
                    models = connection.execute("SELECT DISTINCT model FROM passages").fetchall()
                    rankings += [self._by_meaning(connection, m, query) for (m,) in models if m]
        except (JobError, EndpointError) as error:
            message = f"Your documents could not be searched in full. {error}"
            problems.append(Finding("not-searched", "warning", message))
        with closing(sqlite3.connect(":memory:")) as notes:
            notes.execute(_SCHEMA)
            for path in sorted(KNOWLEDGE.glob("*.md")):
                own = read_passages(path, f"stitch/{path.name}")
                notes.executemany(_INSERT, ((p.source, p.text, None, None, None) for p in own))
            rankings.append(_by_words(notes, query))
        return _merged(rankings)[:count], problems
