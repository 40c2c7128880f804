"""Examples from the logs of `stitch optimize`, with their prompts just as they were sent."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.language_model import read_code
from stitch_agents.jobs import Target, parse
from stitch_agents.jobs.graph import Graph
from stitch_agents.llm.log import Transcript
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import CORRECT, Attempt
from stitch_agents.optimize.opening import START
from stitch_agents.training.data.splits import graph_key, work_key
from stitch_agents.training.folder import Example
from stitch_agents.training.problems import Problem, Source
from stitch_agents.training.reward.checker import Checker
from stitch_runtime.record import source_hash


class Logged:
    def __init__(self, folder: Path) -> None:
        self.folder, self._log = folder, Transcript(folder)
        graphs = (parse(Graph, event["graph"]) for event in self._log.of("graph"))
        self._graph = next(graphs, Graph())
        self._files: dict[str, str] = next((e["files"] for e in self._log.of("start")), {})

    def source(self, precision: str) -> Source | None:
        """None unless it began with a generated module of this precision, whose source remains."""
        starts = [e["result"] for e in self._log.of("job") if e["purpose"] == "start"]
        is_stitched = self._graph.wrapper in {Path(name).name for name in self._files}
        if not (is_stitched and starts and starts[0]["precision"] == precision):
            return None
        header = self._log.of("run")[0]
        target = Target(**header["target"])
        return Source.of(target) if source_hash(target.path) == header["source"] else None

    def _start(self, problem: Problem) -> Stitched:
        text = next(text for name, text in self._files.items() if name.endswith(".cu"))
        return replace(problem.program_with(text), spreads=self._log.spreads)

    def is_of(self, problem: Problem, checker: Checker) -> bool:
        """Whether its first program passes there. One of a submodule, or other inputs, will not."""
        try:
            start = self._start(problem)
        except (RefusedError, StopIteration):
            return False
        is_own = start.is_like(problem.program)
        return self._graph.tensors == problem.graph.tensors and (
            is_own or bool(checker.verify(problem, start).correct)
        )

    def _programs(self, problem: Problem | None) -> dict[str, Stitched]:
        """By the id of the attempt that made each."""
        made = {START: self._start(problem)} if problem else {}
        for event in self._log.of("candidate"):
            attempt = parse(Attempt, event["attempt"])
            if attempt.verdict in CORRECT and (parent := made.get(attempt.parent)):
                with suppress(RefusedError):
                    code = read_code(Reply(**event["reply"]).answer)
                    made[attempt.id] = parent.rewritten(attempt.steps, code, event["blank"])[0]
        return made

    def examples(self, problem: Problem | None) -> Iterator[Example]:
        """Feedback is kept only if the attempt that it led to was correct.

        Without the `problem`, no new reply can be checked, and only correct ones are of use.
        """
        log, programs = self._log, self._programs(problem)
        asked = {e["name"]: e for e in log.of("exchange") if e["role"] == "coder"}
        for event in log.of("candidate"):
            attempt = parse(Attempt, event["attempt"])
            is_correct, parent = attempt.verdict in CORRECT, programs.get(attempt.parent)
            if attempt.id not in asked or not (is_correct or (parent and attempt.skill == "write")):
                continue
            user, graph = asked[attempt.id]["user"], problem.graph if problem else self._graph
            example = Example(
                graph_key(graph) if graph.operators else log.of("run")[0]["source"],
                "log",
                attempt.skill,
                asked[attempt.id]["system"],
                user,
                attempt.steps,
                event["blank"],
                failed_code=_section(user, "# Your last attempt"),
                reply=event["reply"]["text"] if is_correct else None,
                work=work_key(self._graph, _section(user, "# What it computes").splitlines()),
            )
            if problem and parent:
                example = replace(example, problem=problem.id, cuda=parent.files[parent.cuda])
            yield example


def _section(prompt: str, heading: str) -> str:
    """The block of code under this heading."""
    _, _, rest = prompt.partition(f"\n{heading}")
    return rest.partition("```")[2].partition("\n")[2].partition("\n```")[0]
