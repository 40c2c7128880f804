"""A job, or its result, about copies of the same files in another place."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import DeclaredPair, Job, Result, Target, Verify, parse


def moved_job(job: Job, move: Callable[[str], str]) -> Job:
    def target(given: Target) -> Target:
        return replace(given, file=move(given.file))

    def pair(given: DeclaredPair) -> DeclaredPair:
        return replace(
            given,
            reference=target(given.reference),
            candidate=target(given.candidate),
            file=move(given.file),
            inputs=given.inputs and target(given.inputs),
            sources=[*map(move, given.sources)],
        )

    inputs, pairs = job.settings.inputs, [*map(pair, job.settings.pairs)]
    request = job.request
    if isinstance(request, Verify) and (rival := request.rival):
        own = rival.job and moved_job(rival.job, move)
        request = replace(request, rival=replace(rival, target=target(rival.target), job=own))
    return replace(
        job,
        request=request,
        target=target(job.target),
        folder=move(job.folder),
        settings=replace(job.settings, inputs=inputs and target(inputs), pairs=pairs),
        candidate=job.candidate and target(job.candidate),
        out=job.out and move(job.out),
        seen={},
    )


def moved_back(result: Result, copy: Path, home: Path) -> Result:
    """With every path below `copy`, in messages too, put below `home`."""
    old, new = (json.dumps(f"{str(folder).rstrip('/')}/")[1:-1] for folder in (copy, home))
    return parse(Result, json.loads(json.dumps(result.to_json()).replace(old, new)))
