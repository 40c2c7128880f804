"""What the Planner and the Verifier look up: documents, and the memory of earlier runs."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from stitch_agents.jobs import Finding, JobError
from stitch_agents.llm.asking import Asker
from stitch_agents.llm.memory import Lesson, Memory
from stitch_agents.llm.retrieval.library import Library
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.llm.session import Session

NO_GPU = "the host"
"""How the memory names a machine without a GPU."""


def operator_names(operators: Iterable[str]) -> list[str]:
    found = (re.search(r"= (\w+)\(", line) for line in operators)
    return list(dict.fromkeys(name[1] for name in found if name))


class Lookup:
    def __init__(self, session: Session, asker: Asker, gpu: str) -> None:
        self._session, self._gpu = session, gpu
        self._library = Library(embed=asker.client.embed)
        self._memory = Memory() if session.options.memory else None

    @contextmanager
    def _optional(self) -> Iterator[None]:
        """The run goes on without a damaged index or memory."""
        try:
            yield
        except JobError as error:
            self._session.note(Finding(error.findings[0].code, "warning", str(error)))

    def passages(self, *about: str) -> list[Passage]:
        passages, problems = self._library.search(" ".join([self._gpu, *about]))
        self._session.note(*problems)
        return passages

    def recall(
        self, gpu: str | None, bottlenecks: Collection[str], operators: Collection[str]
    ) -> list[str]:
        with self._optional():
            if self._memory:
                return self._memory.recall(gpu or NO_GPU, bottlenecks, operators)
        return []

    def remember(self, attempt: str, lesson: Lesson) -> None:
        run = self._session.log.of("run")[0]["id"]
        with self._optional():
            if self._memory:
                self._memory.remember(f"{run} {attempt}", lesson)
