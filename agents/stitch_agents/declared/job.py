"""Fits a job to the declared pair that it is about."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from stitch_agents.declared import functions
from stitch_agents.declared.building import Build, build
from stitch_agents.jobs import (
    DeclaredPair,
    Finding,
    Job,
    JobError,
    Profiling,
    Result,
    Status,
    Target,
    Verify,
)
from stitch_agents.jobs.workers.forking import loaded_binaries
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import blaming_input, load_file


def pair_of(job: Job) -> DeclaredPair | None:
    """The one whose candidate the job names, or without a candidate the target's first."""

    def is_meant(pair: DeclaredPair) -> bool:
        named, own = job.candidate, pair.candidate
        return named is None or (named.file == own.file and named.name in (own.name, None))

    return next(filter(is_meant, job.settings.pairs), None)


def build_pair(context: Context, pair: DeclaredPair) -> Build:
    if pair.build:
        context.report(f"Building: {pair.build}", user_code=True)
    return build(pair)


def _is_function(context: Context, target: Target) -> bool:
    context.report(f"Importing {target.path.name}", user_code=True)
    with blaming_input(f"Importing {target.path.name}", target.file):
        found = getattr(load_file(target.path), target.name or "", None)
    if not callable(found):
        message = f"{target.path.name} has no class or function {target.name}."
        raise JobError.of(Status.BAD_INPUT, "no-module", message, target.file)
    return not isinstance(found, type)


def _fit(job: Job, pair: DeclaredPair, is_function: bool) -> tuple[Job, dict[str, Target]]:
    """The job about the pair's modules, and the function behind each adapter's file."""
    reference, candidate, adapted = pair.reference, pair.candidate, {}
    inputs = pair.inputs or job.settings.inputs
    if is_function:
        inputs = pair.inputs or Target(reference.file, "get_inputs")
        reference, candidate = (functions.adapter(side, inputs) for side in (reference, candidate))
        adapted = {reference.file: pair.reference, candidate.file: pair.candidate}
        inputs = Target(reference.file, "example")
    if (rival := job.rival) and rival.job and (rivals := pair_of(rival.job)):
        assert isinstance(job.request, Verify)
        build(rivals)
        own = _fit(rival.job, rivals, is_function)[0]
        job = replace(job, request=replace(job.request, rival=replace(rival, job=own)))
    settings = replace(job.settings, inputs=inputs)
    return replace(job, target=reference, candidate=candidate, settings=settings), adapted


def _moved(findings: Iterable[Finding], adapted: dict[str, Target]) -> tuple[Finding, ...]:
    return tuple(
        replace(finding, file=real.file, line=functions.line_of(real))
        if (real := adapted.get(finding.file or ""))
        else finding
        for finding in findings
    )


def honouring_declaration(context: Context, answer: Callable[[Context], Result]) -> Result:
    """Builds the pair before the job, and lets a verdict stand only if that build is what ran."""
    request, pair = context.job.request, pair_of(context.job)
    is_verdict = isinstance(request, Verify)
    if pair is None or not (is_verdict or (isinstance(request, Profiling) and not request.capture)):
        return answer(context)
    torchs = loaded_binaries(os.getpid())
    built = build_pair(context, pair)
    job, adapted = _fit(context.job, pair, _is_function(context, pair.reference))
    try:
        result = answer(replace(context, job=job))
    except JobError as failure:
        result = Result(failure.status, failure.findings)
    try:
        if is_verdict and (result.correct or result.findings[0].code == "wrong-result"):
            built.check_ran(context.template.binaries - torchs)
    except JobError as failure:
        notes = [finding for finding in result.findings if finding.severity != "error"]
        result = replace(
            result, status=failure.status, findings=(*failure.findings, *notes), timing=None
        )
    return replace(result, findings=_moved(result.findings, adapted))
