"""Puts the replies of an earlier run through the build and the Verifier again, without a model."""

from dataclasses import replace
from itertools import groupby

from stitch_agents.coder.tasks import Lead
from stitch_agents.jobs import parse
from stitch_agents.llm.log import Event, Transcript
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import Attempt
from stitch_agents.llm.session import Session, side_by_side
from stitch_agents.verifier.selection import Entry, Selection


def replay(session: Session, selection: Selection, earlier: Transcript) -> None:
    """Each reply changes the program that it changed then, whichever is the best now."""
    start = selection.best
    for logged in earlier.of("start"):
        start = replace(start, program=replace(start.program, files=logged["files"]))
    made = {start.id: start}

    def enter(event: Event) -> Entry | None:
        was = parse(Attempt, event["attempt"])
        parent = made.get(was.parent)
        if parent is None or any(parent.program.resolve(step) != [step] for step in was.steps):
            return None
        parent = replace(parent, unwritten=frozenset(was.steps if event["blank"] else ()))
        return selection.enter(was.id, Lead(parent, was.steps, was.skill), Reply(**event["reply"]))

    events = earlier.candidates
    for iteration, group in groupby(events, lambda event: event["attempt"]["id"].partition(".")[0]):
        session.stage = f"Replaying iteration {iteration}"
        events = list(group)
        entries = [entry for entry in side_by_side(enter, events) if entry]
        decided = selection.decide(events[0]["attempt"]["task"], entries)
        made |= {entry.id: entry.candidate for entry in decided if entry.candidate}
