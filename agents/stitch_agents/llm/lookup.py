"""What the Planner and the Verifier look up: documents, and the memory of earlier runs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from stitch_agents.jobs import Finding, JobError
from stitch_agents.llm import building_blocks
from stitch_agents.llm.asking import Asker
from stitch_agents.llm.memory import Lesson, Memory
from stitch_agents.llm.prompts import PASSAGES
from stitch_agents.llm.retrieval.library import Library
from stitch_agents.llm.retrieval.passages import Passage
from stitch_agents.llm.session import Session

NO_GPU = "the host"
"""How the memory names a machine without a GPU."""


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

    def passages(self, operators: Sequence[str], *about: str) -> list[Passage]:
        """Without the building blocks that cannot compute any of these operators."""
        suited = building_blocks.on_offer(operators)
        unsuited = [note for name, note in building_blocks.notes().items() if name not in suited]
        query = " ".join([self._gpu, *about])
        passages, problems = self._library.search(query, PASSAGES[0] + len(unsuited))
        self._session.note(*problems)
        return [passage for passage in passages if passage not in unsuited]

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
