"""Fits a job to the declared pair that it is about."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from stitch_agents.declared import functions
from stitch_agents.declared.building import Build, build
from stitch_agents.jobs import DeclaredPair, Finding, Job, JobError, Status, Target
from stitch_agents.jobs.workers.forking import loaded_binaries
from stitch_agents.models.under_test import blaming_input, load_file
from stitch_agents.state import State


def pair_of(job: Job) -> DeclaredPair | None:
    """The one whose candidate the job names, or without a candidate the target's first."""

    def is_meant(pair: DeclaredPair) -> bool:
        named, own = job.candidate, pair.candidate
        return named is None or (named.file == own.file and named.name in (own.name, None))

    return next(filter(is_meant, job.settings.pairs), None)


def build_pair(state: State, pair: DeclaredPair) -> Build:
    if pair.build:
        state.report(f"Building: {pair.build}", user_code=True)
    return build(pair)


def _is_function(state: State, target: Target) -> bool:
    state.report(f"Importing {target.path.name}", user_code=True)
    with blaming_input(f"Importing {target.path.name}", target.file):
        found = getattr(load_file(target.path), target.name or "", None)
    if not callable(found):
        message = f"{target.path.name} has no class or function {target.name}."
        raise JobError.of(Status.BAD_INPUT, "no-module", message, target.file)
    return not isinstance(found, type)


def _fit(state: State, pair: DeclaredPair) -> dict[str, Target]:
    """Changes the job. Returns the function behind each adapter's file."""
    reference, candidate, adapted = pair.reference, pair.candidate, {}
    inputs = pair.inputs or state.job.settings.inputs
    if _is_function(state, reference):
        inputs = pair.inputs or Target(reference.file, "get_inputs")
        reference, candidate = (functions.adapter(side, inputs) for side in (reference, candidate))
        adapted = {reference.file: pair.reference, candidate.file: pair.candidate}
        inputs = Target(reference.file, "example")
    settings = replace(state.job.settings, inputs=inputs)
    state.job = replace(state.job, target=reference, candidate=candidate, settings=settings)
    return adapted


def _moved(findings: Iterable[Finding], adapted: dict[str, Target]) -> list[Finding]:
    return [
        replace(finding, file=real.file, line=functions.line_of(real))
        if (real := adapted.get(finding.file or ""))
        else finding
        for finding in findings
    ]


@contextmanager
def honouring_declaration(state: State) -> Iterator[None]:
    """Builds the pair before the job, and lets a verdict stand only if that build is what ran."""
    job, pair = state.job, pair_of(state.job)
    if pair is None or job.command not in ("verify", "profile") or job.options.get("capture"):
        yield
        return
    torchs = loaded_binaries(os.getpid())
    built = build_pair(state, pair)
    adapted = _fit(state, pair)

    def check_binaries() -> None:
        try:
            if job.command == "verify":
                built.check_ran(state.template.binaries - torchs)
        except JobError:
            state.evidence.timing = None
            raise

    try:
        yield
    except JobError as failure:
        if failure.findings[0].code == "wrong-result":
            check_binaries()
        raise JobError(failure.status, *_moved(failure.findings, adapted)) from None
    finally:
        state.findings = _moved(state.findings, adapted)
        state.evidence.findings = _moved(state.evidence.findings, adapted)
    check_binaries()
