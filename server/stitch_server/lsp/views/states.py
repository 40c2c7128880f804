"""A unit's state in a few words, for its lens and for the status bar."""

from dataclasses import dataclass
from typing import Literal

from stitch_agents.jobs import Status
from stitch_server import wording
from stitch_server.lsp.board import Report
from stitch_server.lsp.session import Session
from stitch_server.lsp.units import Unit


@dataclass(frozen=True)
class State:
    kind: Literal["idle", "busy", "good", "doubtful", "bad"]
    text: str


def _gain(report: Report) -> str:
    edited = report.edited
    return f"; {wording.step_time(edited)}" if edited and edited.us else ""


def _of_report(report: Report) -> State:
    result = report.result
    if result.correct:
        return (
            State("idle", "builds, not verified")
            if report.is_build_only
            else State("good", wording.brief(result) + _gain(report))
        )
    if report.draft:
        return State("bad", "not stitched: the draft did not pass")
    if wording.is_out_of_date(result):
        return State("doubtful", "out of date")
    if any(finding.code == "build-error" for finding in result.findings):
        return State("bad", "does not build")
    if result.status == Status.WRONG:
        return State("bad", "wrong result")
    return State("doubtful", "undecided" if result.status == Status.UNDECIDED else "not checked")


def state_of(session: Session, unit: Unit) -> State | None:
    """None for a class about which there is nothing to say."""
    activity, report = session.activities.shown(unit), session.board.verdicts.get(unit.key)
    known = _of_report(report) if report and not report.is_outdated else None
    if activity and activity.is_asking:
        return State("doubtful", "waiting for your answer")
    if activity and activity.edited and activity.doing == "checking":
        return State("busy", f"{wording.edited(activity.edited)}; full check under way…")
    if activity:
        doing = "checking soon" if activity.doing == "waiting" else activity.doing
        stands = known and activity.doing in ("profiling", "optimizing")
        return State("busy", f"{known.text}; {doing}…" if known and stands else f"{doing}…")
    if unit.key in session.unfinished:
        return State("doubtful", "stitching goes on when you save")
    if unit.candidate is None and not (known and report and (unit.is_lone_cuda or report.draft)):
        return None
    for path in session.unsaved(unit):
        return State("idle", f"unsaved edits in {path.name}")
    if unit.changed and not known:  # only a check can tell whether that matters
        return State("doubtful", f"not checked since {unit.changed[0]} changed")
    return known or State("idle", "changed since its check" if report else "not checked yet")
