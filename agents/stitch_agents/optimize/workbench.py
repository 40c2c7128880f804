"""The loop with its turns taken from outside: a coding agent is the Planner and the Coder.

Its edits go through the same rules, sandbox, Verifier and log as a language model's replies.
Every answer is a short text for that agent.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from stitch_agents.coder.language_model import coder_prompt
from stitch_agents.coder.tasks import Candidate, Lead
from stitch_agents.jobs import Job, JobError, Result, Status
from stitch_agents.jobs.graph import operator_names
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import Options, Task
from stitch_agents.llm.session import Session
from stitch_agents.optimize import opening
from stitch_agents.verifier import feedback
from stitch_agents.verifier.selection import Entry, Selection
from stitch_profiles import formatting


def _refusal(code: str, message: str) -> JobError:
    return JobError.of(Status.BAD_INPUT, code, message)


class Workbench:
    """For one thread at a time. Its methods raise `JobError`, or `StopError` once cancelled."""

    def __init__(
        self, job: Job, runner: Runner, progress: Progress, cancelled: threading.Event
    ) -> None:
        self.job = opening.with_candidate(job)
        log, options = opening.open_log(self.job, None, Options())
        self._session = Session(options, log, progress, cancelled)
        try:
            self._run = run = opening.begin(self._session, runner, self.job)
        except BaseException:
            self._end("error", None, "Nothing was optimized.")
            raise
        self._selection = Selection(
            self._session, run.workspace, run.evaluator, run.start, frozenset(), lambda _: None
        )
        self._tried: dict[str, tuple[str, Entry]] = {}
        """Each edit with its title, by its id."""
        self._count = 0
        self._rules = ""

    @property
    def result(self) -> Result:
        """Of the best program."""
        return self._selection.result()

    @property
    def log(self) -> str:
        return str(self._session.log.folder)

    def _end(self, stopped: str, best: str | None, summary: str) -> None:
        with suppress(OSError):
            self._session.log.add("end", {"stopped": stopped, "best": best, "summary": summary})
        self._session.log.close()

    def close(self) -> None:
        best, kept = self._selection.best.id, len(self._selection.kept) - 1
        self._run.workspace.tidy(keep=best)
        self._end("finished", best if kept else None, f"{kept} of {self._count} edits were kept.")

    def _with_notes(self, *lines: str) -> str:
        notes, self._session.findings = dict.fromkeys(self._session.findings), []
        return "\n".join([*filter(None, lines), *(f"Note: {note.message}" for note in notes)])

    def _check_files(self) -> None:
        opening.check_same_module(self.job, self._session.log)
        files = self._selection.best.program.files
        if self._run.workspace.read(files) != files:
            message = f"{' or '.join(files)} changed on disk. Stitch again, to go on from there."
            raise _refusal("changed-meanwhile", message)

    def _entry(self, edit: str) -> tuple[str, Entry]:
        if edit not in self._tried:
            raise _refusal("no-such-edit", f"There is no edit {edit}, or it was undone.")
        if not self._tried[edit][1].is_correct:
            raise _refusal("not-correct", f"{edit} is {self._tried[edit][1].verdict}.")
        return self._tried[edit]

    def _base(self, edit: str | None) -> Candidate:
        self._check_files()
        return (self._entry(edit)[1].candidate if edit else None) or self._selection.best

    def _lead(self, names: Sequence[str], edit: str | None) -> Lead:
        base = self._base(edit)
        if not names:
            raise _refusal("usage", "Name one step or more.")
        found = opening.steps_named(names, base.program, self._run.problem.graph)
        return Lead(base, found, "optimize")

    def steps(self, count: int, edit: str | None = None) -> str:
        """A line for each, the dearest first."""
        base = self._base(edit)
        profile = self._run.evaluator.profile(base)
        spots = run.hotspots if (run := feedback.run_of(profile)) else ()
        rows = []
        for unit in base.program.units(self._run.problem.graph):
            ids = {unit.id, *unit.repeats}
            own = [spot for spot in spots if feedback.is_about(spot, ids)]
            ms, floor = sum(s.ms for s in own), sum(s.floor_ms or 0 for s in own)
            cause = feedback.bottleneck(profile, ids) or next((s.cause for s in own if s.cause), "")
            facts = [
                " ".join(operator_names(unit.operators)[:6]),
                f"in {len(ids)} layers" * (len(ids) > 1),
                "runs in PyTorch" * unit.in_pytorch,
                formatting.time(ms) if own else "",
                f"floor {formatting.time(floor)}" if floor else "",
                f"bottleneck: {cause}" if cause else "",
            ]
            rows.append((ms, f"{unit.id}: {'; '.join(filter(None, facts))}"))
        lines = [line for _, line in sorted(rows, key=lambda row: -row[0])]
        head = formatting.totals(run) if run else "There is no profile, so these have no times."
        more = f"And {len(lines) - count} more." * (len(lines) > count)
        return self._with_notes(head, *lines[:count], more)

    def read(self, names: Sequence[str], edit: str | None = None) -> str:
        """The Coder's prompt. Its rules come only when they differ from the last."""
        lead = self._lead(names, edit)
        prompt = coder_prompt(self._run.problem, Task("Make these faster", lead.steps), lead)
        rules, self._rules = prompt.system * (prompt.system != self._rules), prompt.system
        return f"{rules}\n\n{prompt.user}".strip()

    def try_edit(self, names: Sequence[str], code: str, title: str, edit: str | None = None) -> str:
        """Nothing of the user's is written."""
        lead, selection = self._lead(names, edit), self._selection
        self._count += 1
        reply = Reply(code if "```" in code else f"```cuda\n{code}\n```")
        entry = selection.enter(f"e{self._count}", lead, reply)
        if selection.is_promising(entry):
            entry = replace(entry, verdict="faster")
        selection.record(title, entry)
        self._tried[entry.id] = (title, entry)
        return self._with_notes(f"{entry.id}: {entry.verdict}. {entry.evidence}")

    def keep(self, edit: str) -> str:
        """It is written if it wins a second race, and stays if it then passes in place."""
        self._check_files()
        (title, entry), selection = self._entry(edit), self._selection
        if entry.verdict != "faster":
            message = f"{edit} is {entry.verdict}, and only an edit that is faster can be kept."
            raise _refusal("not-faster", message)
        entry = selection.challenge(entry)
        selection.record(title, entry, is_revised=True)
        self._tried[edit] = (title, entry)
        if entry.verdict == "kept":
            selection.final_test()
            if selection.best.id != edit:
                del self._tried[edit]
                return self._with_notes(f"{edit} was not kept.")
        return self._with_notes(f"{edit}: {entry.verdict}. {entry.evidence}")

    def undo(self) -> str:
        self._check_files()
        selection, last = self._selection, self._selection.best.id
        if len(selection.kept) == 1:
            raise _refusal("nothing-kept", "No edit has been kept, so there is none to undo.")
        selection.undo()
        del self._tried[last]
        return self._with_notes(f"{last} is undone. The best is {selection.best.id} again.")
