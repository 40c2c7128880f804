"""Turns a profile into findings: the hotspots that are worth a diagnostic. Free of torch."""

from collections.abc import Iterator

from stitch_agents.jobs import Finding, Result, Severity, Status
from stitch_profiles import formatting
from stitch_profiles.advice import FAULTS
from stitch_profiles.lines import by_line, ranked
from stitch_profiles.records import Hotspot, Place, Profile, Run

WORTHWHILE = 0.05
"""The share of a run's time from which a line is reported. Faults are reported at any share."""


def _finding(hotspot: Hotspot, place: Place | None, heading: str) -> Finding:
    is_fault = hotspot.cause in FAULTS
    code = hotspot.cause if is_fault or hotspot.kind == "gap" else "hotspot"
    severity: Severity = "warning" if is_fault else "info"
    where = (place.file, place.line) if place else (None, None)
    return Finding(code, severity, heading + formatting.sentence(hotspot), *where)


def _is_reported(hotspot: Hotspot, run: Run) -> bool:
    # A program has to load its weights and fetch its results, once.
    is_habit = run.label != "program" or hotspot.count > 1 or hotspot.kind == "kernel"
    return hotspot.share >= WORTHWHILE or (hotspot.cause in FAULTS and is_habit)


def _of_run(run: Run, is_alone: bool) -> Iterator[Finding]:
    heading = "" if is_alone or run.name == "Original" else f"{run.name}: "
    for total, parts in ranked(run):
        if not _is_reported(total, run):
            continue
        if total.kind == "gap":  # on its worst line, and on any other that is worth it alone
            for hotspot in [parts[0], *(part for part in parts[1:] if part.share >= WORTHWHILE)]:
                yield _finding(hotspot, hotspot.place, heading)
        elif total.place or not total.cuda:
            yield _finding(total, total.place, heading)
    on_cuda = (hotspot for hotspot in run.hotspots if hotspot.cuda and hotspot.kind == "kernel")
    for hotspot in by_line(on_cuda, lambda hotspot: hotspot.cuda):
        if _is_reported(hotspot, run):
            yield _finding(hotspot, hotspot.culprit, "" if run.device is None else heading)


def findings_of(profile: Profile) -> list[Finding]:
    found = [each for run in profile.runs for each in _of_run(run, len(profile.runs) == 1)]
    return found + [Finding("profile-note", "info", note) for note in profile.notes]


def result_of(profile: Profile) -> Result:
    """For a profile that no worker made."""
    return Result(
        Status.CORRECT,
        tuple(findings_of(profile)),
        "host" if profile.tool == "estimate" else "cuda",
        profile.card.name if profile.card else None,
        profile=profile,
    )
