"""Turns replies into verdicts, and keeps the best program on disk. Measurement alone decides."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.workspace import Workspace
from stitch_agents.coder.language_model import read_code
from stitch_agents.coder.tasks import Candidate, Lead
from stitch_agents.jobs import Finding, JobError, Result
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import CORRECT, Attempt, StopError, Verdict
from stitch_agents.llm.session import Session
from stitch_agents.verifier import feedback, paired
from stitch_agents.verifier.evaluation import Evaluator


@dataclass(frozen=True)
class Entry:
    """A reply of the Coder, checked."""

    id: str
    lead: Lead
    reply: Reply
    verdict: Verdict
    evidence: str
    code: str = ""
    candidate: Candidate | None = None
    steps: tuple[str, ...] = ()
    """What the lead's steps have become."""

    @property
    def is_correct(self) -> bool:
        return self.verdict in CORRECT

    @property
    def ms(self) -> float | None:
        timing = self.candidate and self.candidate.result.timing
        return timing.ms if timing else None


def by_speed(entries: Sequence[Entry]) -> list[Entry]:
    """The correct ones among entries that had one rival."""

    def rank(entry: Entry) -> tuple[float, float]:
        gain = entry.candidate and entry.candidate.result.gain
        return -paired.ratio_of(gain) if gain else -1, entry.ms or float("inf")

    return sorted((entry for entry in entries if entry.is_correct), key=rank)


class Selection:
    def __init__(
        self,
        session: Session,
        workspace: Workspace,
        evaluator: Evaluator,
        start: Candidate,
        unwritten: frozenset[str],
        improved: Callable[[Result], None],
    ) -> None:
        self._session, self._workspace, self._evaluator = session, workspace, evaluator
        self._improved = improved
        self.kept = [start]
        self.base = replace(start, unwritten=unwritten)
        """What new tasks start from: the best, or from scratch the Coder's own draft."""
        self._is_on_disk = True

    @property
    def best(self) -> Candidate:
        return self.kept[-1]

    @property
    def speedup(self) -> float | None:
        """Of the best over the first, if each that was kept won a race with the one before."""
        gains = [candidate.result.gain for candidate in self.kept[1:]]
        ratios = [paired.ratio_of(gain) for gain in gains if gain]
        return math.prod(ratios) if ratios and len(ratios) == len(gains) else None

    def result(self) -> Result:
        """Of the best program, with the files that hold it."""
        best, workspace = self.best, self._workspace
        files = workspace.files_of(best.program, None if self._is_on_disk else best.id)
        return replace(best.result, files=files, gain=None)

    def enter(self, name: str, lead: Lead, reply: Reply, *, profiled: bool = False) -> Entry:
        """From any thread. It is `profiled` if its profile will be wanted once it passes."""
        code, parent = "", lead.parent
        try:
            code = read_code(reply.answer, reply.is_cut_short)
            program, steps = parent.program.changed(lead.steps, code, lead.is_blank)
        except RefusedError as refusal:
            return Entry(name, lead, reply, "refused", str(refusal), code)
        result = self._evaluator.check(name, program, self.best, profiled=profiled)
        candidate = Candidate(name, program, result, parent.unwritten - set(lead.steps))
        entry = Entry(name, lead, reply, "unmeasured", "", code, candidate, steps)
        return self._judged(entry, result, self.best.result)

    @staticmethod
    def _judged(entry: Entry, result: Result, rival: Result) -> Entry:
        assert entry.candidate is not None
        entry = replace(entry, candidate=(candidate := replace(entry.candidate, result=result)))
        if failure := feedback.failure_of(result):
            said = feedback.faults(result, candidate.program.files)
            return replace(entry, verdict=failure, evidence=said)
        if not feedback.keeps_coverage(result, rival):
            shares = f"{result.coverage or 0:.0%} of operators, down from {rival.coverage:.0%}"
            said = f"It hands work back to PyTorch: it covers {shares}."
            return replace(entry, verdict="refused", evidence=said)
        verdict: Verdict = "not-faster" if feedback.are_comparable(result, rival) else "unmeasured"
        return replace(entry, verdict=verdict, evidence=feedback.comparison(result, rival))

    def is_promising(self, entry: Entry) -> bool:
        """Whether its first check showed a gain."""
        return bool(
            entry.candidate and feedback.is_faster(entry.candidate.result, self.best.result)
        )

    def challenge(self, entry: Entry) -> Entry:
        """Both are measured again, so neither one lucky timing nor a drifting GPU decides."""
        assert entry.candidate is not None
        best = self.best
        again = self._evaluator.check(entry.id, entry.candidate.program, best, against=best.id)
        if not again.correct:
            return self._judged(entry, again, best.result)
        rival = best.result
        if again.gain is None:  # there was no race, so the best gets a job of its own
            rival = self._evaluator.check(best.id, best.program, against=entry.id)
            if rival.correct and rival.timing:
                self.kept[-1] = replace(best, result=replace(best.result, timing=rival.timing))
        entry = self._judged(entry, again, rival)
        if not feedback.is_faster(again, rival):
            return entry
        assert entry.candidate is not None
        self.kept.append(entry.candidate)
        self._session.log.once("kept", entry.id, self._announce)
        return replace(entry, verdict="kept", evidence=f"{entry.evidence} It is the best now.")

    def _announce(self) -> dict[str, object]:
        if self.publish():
            self._improved(self.result())
        return {"candidate": self.best.id}

    def publish(self, *others: Candidate) -> bool:
        best, workspace = self.best, self._workspace
        try:
            copies = workspace.publish(best.program, [c.program for c in (*self.kept, *others)])
        except JobError as error:
            self._is_on_disk, why = False, error.findings[0]
            workspace.lay_out(best.id, best.program)
            where = workspace.folder_of(best.id).parent
            message = f"{why.message} It is left alone, and this run's programs are in {where}."
            self._session.note(replace(why, message=message))
            return False
        for copy in copies:
            message = f"The file as you wrote it is kept in {copy.name}."
            self._session.note(Finding("edits-kept", "info", message, str(copy), 1))
        self._is_on_disk = True
        return True

    def decide(self, task: str, entries: Sequence[Entry]) -> list[Entry]:
        """Keeps the fastest, if it is faster than the best, and logs them all."""
        decided = {entry.id: entry for entry in entries}
        for entry in by_speed(entries):
            if self.is_promising(entry):
                decided[entry.id] = self.challenge(entry)
        for entry in decided.values():
            self.record(task, entry)
        return list(decided.values())

    def advance(self, entry: Entry) -> bool:
        """Whether this correct entry is the base now.

        From scratch, one that writes a further step joins the draft however slow it is.
        """
        new, base = entry.candidate, self.base
        assert new is not None
        unraced = replace(new.result, gain=None)  # its rival was the best, and not the draft
        is_better_draft = self._session.options.from_scratch and (
            len(new.unwritten) < len(base.unwritten) or feedback.is_faster(unraced, base.result)
        )
        if has_gained := entry.verdict == "kept" or is_better_draft:
            self.base = new
        return has_gained

    def record(self, task: str, entry: Entry, is_revised: bool = False) -> None:
        lead = entry.lead
        attempt = Attempt(
            entry.id, lead.parent.id, task, lead.steps, lead.skill, entry.verdict, entry.evidence,
            entry.ms,
        )  # fmt: skip
        fields = {"attempt": asdict(attempt), "reply": asdict(entry.reply), "blank": lead.is_blank}
        self._session.log.once("candidate", entry.id + " again" * is_revised, lambda: fields)

    def final_test(self) -> None:
        """Of the user's own files. A program that fails gives way to the one before it."""
        while self.publish() and len(self.kept) > 1:
            result = None
            with suppress(StopError):
                result = self._evaluator.in_place(f"Final test of {self.best.id}")
            if result is None or result.correct is None:
                why = result.findings[0].message if result else "The run was stopped."
                message = f"{self.best.id} passed the Verifier twice, but had no final test. {why}"
                self._session.note(Finding("no-final-test", "info", message))
                return
            if result.correct:
                self.kept[-1] = replace(
                    self.best, result=replace(result, gain=self.best.result.gain)
                )
                return
            why = result.findings[0].message
            message = f"{self.best.id} failed the final test, and was undone. {why}"
            self._session.note(Finding("final-test-failed", "warning", message))
            self.undo()

    def undo(self) -> None:
        """The program before the best comes back."""
        dropped = self.kept.pop()
        self._session.log.once("undone", dropped.id, lambda: {"candidate": dropped.id})
        if self.publish(dropped):
            self._improved(self.result())
