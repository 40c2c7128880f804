"""Makes a data set. Whatever was stitched or checked stays, so a second run goes on from there."""

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from stitch_agents.jobs import Describe, Finding, Result, Target
from stitch_agents.jobs.graph import Graph
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.training.data import synthesis
from stitch_agents.training.data.built_in import BuiltIn
from stitch_agents.training.data.logged import Logged
from stitch_agents.training.data.splits import graph_key, split
from stitch_agents.training.folder import Example, bad_folder
from stitch_agents.training.problems import Problem, Source
from stitch_agents.training.reward.checker import Checker
from stitch_runtime.support import write_atomically

SYNTHESISED = "a synthesised problem"
_TRIES = 10
"""Compositions for each problem that is wanted."""


def _tally(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "problems": len({example.graph for example in examples}),
        "prompts": len(examples),
        "with_reply": sum(example.reply is not None for example in examples),
        "checkable": sum(example.problem is not None for example in examples),
        "skills": dict(Counter(example.skill for example in examples)),
        "origins": dict(Counter(example.origin for example in examples)),
    }


class DataMaker:
    def __init__(self, checker: Checker, progress: Progress = lambda _: None) -> None:
        self._checker, self._progress, self._folder = checker, progress, checker.folder
        self.findings: list[Finding] = []
        self._dropped: list[str] = []
        self._by_graph: dict[str, Problem] = {}

    def _drop(self, source: Source, result: Result) -> None:
        why = result.findings[0]
        self._dropped.append(why.code)
        shutil.rmtree(self._folder.problems / source.id, ignore_errors=True)
        if source.origin != SYNTHESISED:
            message = f"This problem is left out. {why.message}"
            self.findings.append(Finding("left-out", "warning", message, source.origin, 1))

    def _described(self, source: Source) -> Problem | None:
        if known := Problem.load(self._folder, source.id):
            return known
        problem = Problem(self._folder, source.id, source.entry, source.name, Graph())
        write_atomically({problem.path / name: data for name, data in source.files.items()})
        request = Describe(probe=source.origin == SYNTHESISED)
        result = self._checker.run(replace(problem.job, request=request))
        if result.graph is None:
            self._drop(source, result)
            return None
        problem = replace(problem, graph=result.graph)
        problem.save()
        return problem

    def _stitched(self, pair: tuple[Source, Problem]) -> Problem | None:
        source, problem = pair
        if not (problem.result and problem.result.precision == problem.job.precision):
            if not (result := self._checker.run(problem.job)).correct:
                self._drop(source, result)
                return None
            problem = replace(problem, result=result)
            problem.save()
            self._checker.remember(problem, result)
        self._by_graph[graph_key(problem.graph)] = problem
        self._progress(f"Stitching problem {len(self._by_graph)}")
        return problem

    def _add(self, sources: Iterable[Source], once_each: bool = True) -> dict[str, Problem]:
        """Those that could be stitched, by id. Of those with the same graph, only the first."""
        distinct = [*{source.id: source for source in sources}.values()]
        described = self._checker.side_by_side(self._described, distinct)
        seen, new = set(self._by_graph), []
        for source, problem in zip(distinct, described, strict=True):
            if problem and once_each and graph_key(problem.graph) in seen:
                self._dropped.append("same-graph")
            elif problem:
                seen.add(graph_key(problem.graph))
                new.append((source, problem))
        return {p.id: p for p in self._checker.side_by_side(self._stitched, new) if p}

    def _synthesise(self) -> list[Problem]:
        recipe, made = self._folder.recipe, list[Problem]()
        wanted = recipe.data.synthesise
        texts = synthesis.sources(recipe.data, recipe.seed, _TRIES * wanted)
        while batch := list(islice(texts, wanted - len(made))):
            files = ({"model.py": text.encode()} for text in batch)
            made += self._add(Source("model.py", None, f, SYNTHESISED) for f in files).values()
        if len(made) < wanted:
            message = (
                f"Only {len(made)} of {wanted} synthesised problems were distinct and usable. "
                "Allow more operators, longer chains or other shapes."
            )
            self.findings.append(Finding("few-problems", "warning", message))
        return made

    def _from_logs(self, runs: Sequence[Logged]) -> list[Example]:
        sources = [run.source(self._folder.recipe.data.precision) for run in runs]
        problems, examples = self._add(filter(None, sources), once_each=False), list[Example]()
        for run, source in zip(runs, sources, strict=True):
            problem = problems.get(source.id) if source else None
            problem = problem if problem and run.is_of(problem, self._checker) else None
            examples += run.examples(problem)
            if problem is None:
                message = (
                    f"The run in {run.folder} serves the warm start only: it was not of a whole "
                    "generated module at this precision, or its original has changed or gone."
                )
                self.findings.append(Finding("not-checkable", "info", message))
        return examples

    def make(self, targets: Sequence[Target] = (), logs: Sequence[Path] = ()) -> dict[str, Any]:
        """Gives what the data set holds."""
        folder, recipe = self._folder, self._folder.recipe
        if folder.has_weights:
            message = "Training has begun here, and a new split would leak. Use another folder."
            raise bad_folder(message)
        runs = [Logged(log) for log in logs]
        self._progress("Reading the problems")
        problems = [*self._add(map(Source.of, targets)).values(), *self._synthesise()]
        self._progress("Seeding faults")
        made = self._checker.side_by_side(
            lambda problem: list(BuiltIn(problem, self._checker).examples()), problems
        )
        examples = [example for each in made for example in each] + self._from_logs(runs)
        if not examples:
            why = "".join(f" {finding.message}" for finding in self.findings[:3])
            raise bad_folder(f"There is no example. Name problems or logs, or synthesise.{why}")
        splits = split(examples, recipe.data.held_out, recipe.seed)
        summary: dict[str, Any] = {name: _tally(chosen) for name, chosen in splits.items()}
        summary["dropped"] = dict(Counter(self._dropped))
        folder.write_data(splits, summary)
        return summary
