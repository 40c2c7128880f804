"""Checks and times the steps that differ from the last job's, ahead of the full schedule.

The trial is the one that rejects the controls, under conditioned weights. The schedule has it too,
so what fails here would fail there.
"""

import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.jobs import EditedSteps
from stitch_agents.verifier import gpu_lock
from stitch_agents.verifier.candidate import RefusalError
from stitch_agents.verifier.contention import Contention
from stitch_agents.verifier.expectation import Expectation
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.oracle import LeftOutError
from stitch_agents.verifier.schedule import Schedule
from stitch_agents.verifier.trials import EXAMPLE
from stitch_runtime.source.definitions import read_source

WARM_UP, CALLS = 3, 5
_WHEN = "while its steps were timed"


@dataclass
class _Version:
    """The last text whose steps passed."""

    program: Stitched | None = None
    times: dict[str, float] = field(default_factory=dict)


def _differing(new: Stitched, old: Stitched) -> tuple[list[str], list[str]]:
    """The steps of each that the other lacks, or has with other code."""
    ours, theirs = new.step_ids, old.step_ids
    with suppress(RefusedError):
        same = {*ours} & {*theirs} - {*new.steps_unlike(old)}
        return [s for s in ours if s not in same], [s for s in theirs if s not in same]
    return [], []


def _total(times: dict[str, float], steps: list[str]) -> float | None:
    """A step that prepares weights takes none of a call's time."""
    return sum(times.get(step, 0) for step in steps) or None


class EditCheck:
    def __init__(self, schedule: Schedule, generated: GeneratedModule) -> None:
        """Does all that needs no library yet."""
        self._schedule = schedule
        self._program = Stitched({"": read_source(generated.cuda)}, "", "")
        self._last = schedule.context.kept.once("version", generated.cuda, _Version)
        self._new, self._old = _differing(self._program, self._last.program or self._program)
        self._proof: Expectation | None = None
        self._is_noted = False
        if self._new:
            with gpu_lock.using(schedule.context.device):
                first = schedule.oracle.attempt(EXAMPLE)
            self._proof = next(schedule.conditioned(first)).proof

    def run(self) -> None:
        """Raises if they are wrong."""
        schedule = self._schedule
        if self._proof:
            # The schedule decides what a refusal means.
            with suppress(LeftOutError, RefusalError):
                schedule.run(self._proof.trial, self._proof)
                was = _total(self._last.times, self._old)
                self.note()
                edited = EditedSteps((*self._new,), _total(self._last.times, self._new), was)
                schedule.context.send({"edited": asdict(edited)})
        if self._new:
            with gpu_lock.using(schedule.context.device):
                schedule.judge.begin_again(schedule.candidate)

    def note(self) -> None:
        """This text has passed, and the next is compared with it."""
        if not self._is_noted:
            self._last.times = self._times() if self._schedule.context.on_gpu else {}
            self._last.program, self._is_noted = self._program, True

    def _times(self) -> dict[str, float]:
        """None at all while another program uses the GPU."""
        schedule, samples = self._schedule, list[dict[str, float]]()
        candidate, inputs, device = schedule.candidate, schedule.inputs, schedule.context.device
        schedule.make_room(inputs.full_batch)
        with gpu_lock.using(device, alone=True):
            example = inputs.make(replace(EXAMPLE, batch=inputs.full_batch))
            candidate.ask("start_timing", _WHEN, example, free=inputs.free, is_timed=True)
            for seed in range(WARM_UP + CALLS):
                schedule.judge.restart(candidate)
                samples.append(candidate.ask("time_steps", _WHEN, seed=seed)[0]["times"])
            (contention := Contention(device)).probe()
        steps = () if contention.is_busy else samples[0]
        return {s: statistics.median(times[s] for times in samples[WARM_UP:]) for s in steps}
