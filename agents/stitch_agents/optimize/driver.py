"""One run of `stitch optimize`, from the verified program to the outcome."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stitch_agents.coder.edits.handwritten import Handwritten
from stitch_agents.coder.edits.workspace import Workspace
from stitch_agents.coder.language_model import LanguageModelCoder
from stitch_agents.jobs import Finding, Job, JobError, Result, Status
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.workers.pool import Progress
from stitch_agents.llm.asking import Asker
from stitch_agents.llm.choice import Models
from stitch_agents.llm.log import Transcript
from stitch_agents.llm.lookup import Lookup
from stitch_agents.llm.prompts import Problem
from stitch_agents.llm.records import Options, Stop, StopError
from stitch_agents.llm.session import Session
from stitch_agents.loop import iterate
from stitch_agents.optimize import opening
from stitch_agents.optimize.outcome import Outcome
from stitch_agents.optimize.replay import replay
from stitch_agents.planner.language_model import LanguageModelPlanner
from stitch_agents.planner.task_list import TaskLister
from stitch_agents.verifier.evaluation import Evaluator
from stitch_agents.verifier.language_model import LanguageModelVerifier
from stitch_agents.verifier.selection import Selection


def _as_job_error(error: JobError | OSError) -> JobError:
    if isinstance(error, OSError):
        message = f"{error.filename or 'A file of the run'} cannot be used: {error.strerror}."
        return JobError.of(Status.BAD_INPUT, "cannot-write", message)
    return error


def _outcome_of(attempt: Callable[[], Outcome]) -> Outcome:
    """Whatever ends a run before it has a verified program."""
    try:
        return attempt()
    except opening.UnsoundStartError as error:
        return Outcome(error.result)
    except StopError as stop:
        cancelled = Finding("cancelled", "warning", "Cancelled.")
        return Outcome(Result(Status.UNDECIDED, (cancelled,)), stop.reason)
    except (JobError, OSError) as error:
        failure = _as_job_error(error)
        return Outcome(Result(failure.status, failure.findings))


@contextmanager
def _warning_of_errors(session: Session) -> Iterator[None]:
    """Once there is a verified program, nothing takes it away."""
    try:
        yield
    except (JobError, OSError) as error:
        session.note(*(replace(f, severity="warning") for f in _as_job_error(error).findings))


def _loop(
    session: Session,
    problem: Problem,
    asker: Asker,
    evaluator: Evaluator,
    selection: Selection,
    excluded: frozenset[str],
) -> Stop:
    lookup = Lookup(session, asker, problem.graph.card)
    lister = TaskLister(session, problem, asker, lookup, evaluator)
    planner = LanguageModelPlanner(session, problem.graph, lister, selection.base, excluded)
    verifier = LanguageModelVerifier(session, problem, asker, lookup, evaluator, selection)
    evaluator.profile(selection.base)  # the Planner waits for this, so it has the GPU first
    with evaluator.getting_ready(selection.base, profiled=session.options.candidates == 1):
        iterate(planner, LanguageModelCoder(problem, asker), verifier)
    return planner.stopped


class Optimization:
    """`improved` hears of each faster program, once it is on disk. It and `progress` may be called
    from any thread. `models` may be None only for a replay."""

    def __init__(
        self,
        job: Job,
        models: Models | None,
        runner: Runner,
        options: Options | None = None,
        progress: Progress = lambda _: None,
        improved: Callable[[Result], None] = lambda _: None,
    ) -> None:
        self._job, self._models, self._runner = opening.with_candidate(job), models, runner
        self._options, self._progress, self._improved = options or Options(), progress, improved
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        """From any thread. `run` returns soon, with the best program so far on disk."""
        self._cancelled.set()

    def run(self) -> Outcome:
        return _outcome_of(self._run_logged)

    def _run_logged(self) -> Outcome:
        if self._models is None and self._options.replay is None:
            message = (
                "No language model is chosen. Set STITCH_MODEL, with OPENAI_BASE_URL or "
                "OPENAI_API_KEY, or pass --model and --base-url."
            )
            raise JobError.of(Status.BAD_INPUT, "no-model", message)
        earlier = Transcript(Path(self._options.replay)) if self._options.replay else None
        if earlier:
            opening.check_same_module(self._job, earlier)
        log, options = opening.open_log(self._job, self._models, self._options, earlier)
        with closing(log):
            session = Session(options, log, self._progress, self._cancelled)
            outcome = _outcome_of(lambda: self._run(session, earlier))
            end = {"stopped": outcome.stopped, "best": outcome.best, "summary": outcome.summary()}
            with suppress(OSError):
                log.add("end", end)
        return outcome

    def _run(self, session: Session, earlier: Transcript | None) -> Outcome:
        run = opening.begin(session, self._runner, self._job, earlier)
        workspace, evaluator, start = run.workspace, run.evaluator, run.start
        chosen, excluded = self._chosen_steps(session.options, run)
        unwritten = chosen if session.options.from_scratch else frozenset()
        selection = Selection(session, workspace, evaluator, start, unwritten, self._improved)

        stopped: Stop = "error"
        try:
            with _warning_of_errors(session), session.on_the_clock():
                if earlier:
                    replay(session, selection, earlier)
                    stopped = "finished"
                elif self._models:
                    asker = Asker(session, self._models)
                    with closing(asker.client):
                        stopped = _loop(session, run.problem, asker, evaluator, selection, excluded)
        except StopError as stop:
            stopped = stop.reason
        return self._close(session, workspace, selection, stopped)

    @staticmethod
    def _chosen_steps(
        options: Options, run: opening.Begun
    ) -> tuple[frozenset[str], frozenset[str]]:
        """Those that the run may rewrite, and the others."""
        program, graph = run.start.program, run.problem.graph
        if options.from_scratch and isinstance(program, Handwritten):
            message = "--from-scratch works on the generated module. Name no candidate."
            raise JobError.of(Status.BAD_INPUT, "usage", message, run.workspace.candidate.file)
        ids = frozenset(unit.id for unit in program.units(graph))
        chosen = frozenset(opening.steps_named(options.only, program, graph)) or ids
        return chosen, ids - chosen

    @staticmethod
    def _close(
        session: Session, workspace: Workspace, selection: Selection, stopped: Stop
    ) -> Outcome:
        log, session.stage = session.log, ""
        with _warning_of_errors(session):
            selection.final_test()
        if session.options.from_scratch and selection.base.id != opening.START:
            message = (
                f"The Coder's own program is in {workspace.folder_of(selection.base.id)}. "
                f"Steps that are still the compiler's: {len(selection.base.unwritten)}."
            )
            session.note(Finding("from-scratch", "info", message))
        workspace.tidy(keep=selection.best.id)
        result, first = selection.result(), selection.kept[0].result.timing
        findings = tuple(dict.fromkeys([*session.findings, *result.findings]))
        best = selection.best.id if len(selection.kept) > 1 else None
        return Outcome(
            replace(result, findings=findings),
            stopped,
            str(log.folder),
            log.tokens,
            log.attempts,
            best,
            first.ms if first else None,
            selection.speedup,
        )
