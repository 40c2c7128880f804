"""Builds, checks, times and profiles programs, each as an ordinary job, and logs every result."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace

from stitch_agents.coder.edits.handwritten import Handwritten
from stitch_agents.coder.edits.program import Program
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.edits.workspace import Workspace
from stitch_agents.coder.tasks import Candidate
from stitch_agents.jobs import (
    Finding,
    Job,
    JobError,
    Profiling,
    Request,
    Result,
    Status,
    Verify,
    parse,
)
from stitch_agents.jobs.runners.base import POLL_SECONDS, Runner
from stitch_agents.jobs.runners.relocation import moved_back
from stitch_agents.llm.session import Session
from stitch_profiles.records import Profile

_CANARY = "stitch_reads_this_copy"
FATAL = ("cluster-failed", "missing-tool", "too-large", "weak-sandbox")
"""No other candidate would fare better."""

KEEP_SECONDS = 600
"""For how long a worker keeps its references, while the model writes the next candidate."""


def run_job(session: Session, runner: Runner, job: Job, doing: str) -> Result:
    """A job that was cancelled has no result, and ends the run."""
    session.check()
    result = runner.run(job, lambda stage: session.say(f"{doing}: {stage}"), session.cancelled)
    if result.correct is None:
        session.check()
        if result.findings and result.findings[0].code in FATAL:
            raise JobError(result.status, *result.findings)
    return result


class Evaluator:
    def __init__(self, session: Session, runner: Runner, workspace: Workspace, start: Program):
        self._session, self._runner, self._workspace = session, runner, workspace
        self._start, seed = start, workspace.job.seed
        self._second_seed = secrets.randbelow(10**9) if seed is None else seed + 1
        self.profiles: dict[str, Profile] = {}
        """Those taken so far, by candidate."""
        self._readying: Future[Result] | None = None
        self._under_way, self._turn = 0, threading.Condition()

    def _job(self, name: str, program: Program, request: Request, seed: int | None = None) -> Job:
        job = self._workspace.lay_out(name, program)
        return replace(job, request=request, sandbox=True, seed=seed or job.seed)

    @contextmanager
    def getting_ready(self, start: Candidate, *, profiled: bool) -> Iterator[None]:
        """Checks a copy of the start while the model thinks, for what that leaves behind: a worker
        with its references, each kernel's build, and profilers if checks will be `profiled`."""
        program, cancelled = start.program, threading.Event()
        is_kept = self._runner.keeps_workers and not self._workspace.job.settings.pairs
        with ThreadPoolExecutor(1) as thread:
            if is_kept and isinstance(program, Stitched) and start.result.device == "cuda":
                request = Verify(
                    trusted_cuda=program.files[program.cuda],
                    keep_seconds=KEEP_SECONDS,
                    profiles_next=profiled and not self._workspace.job.serving.submodule,
                )
                job = self._job(start.id, program, request)
                self._readying = thread.submit(self._runner.run, job, cancelled=cancelled)
            try:
                yield
            finally:
                cancelled.set()

    def _await_readiness(self) -> None:
        """A job that did not wait would get another worker, and do the same work again."""
        while self._readying and not wait([self._readying], POLL_SECONDS).done:
            self._session.check()

    def _run(self, job: Job, doing: str) -> Result:
        """If memory runs out, it is run again with no other job of this run beside it."""
        with self._turn:
            self._under_way += 1
        try:
            result = run_job(self._session, self._runner, job, doing)
        finally:
            with self._turn:
                self._under_way -= 1
                self._turn.notify_all()
        if not any(finding.is_shortage for finding in result.findings):
            return result
        with self._turn:
            self._turn.wait_for(lambda: not self._under_way)
            return run_job(self._session, self._runner, job, f"{doing} again")

    def _on_copy(
        self, purpose: str, name: str, program: Program, request: Request, seed: int | None = None
    ) -> Result:
        workspace = self._workspace

        def run() -> dict[str, object]:
            self._await_readiness()
            job = self._job(name, program, request, seed)
            result = self._run(job, f"{purpose} {name}")
            result = moved_back(result, workspace.folder_of(name), workspace.root)
            return {"candidate": name, "purpose": purpose, "result": result.to_json()}

        event = self._session.log.once("job", f"{purpose} {name} {program.digest}", run)
        result = parse(Result, event["result"])
        notable = (f for f in result.findings if f.code == "worker-lost")
        self._session.note(*notable)
        return result

    def check(
        self,
        name: str,
        program: Program,
        rival: Candidate | None = None,
        against: str | None = None,
        *,
        profiled: bool = False,
    ) -> Result:
        """The full Verifier, and a race with `rival`. A second check is `against` another
        candidate, and has another seed. If it is `profiled`, `profile` may need no job."""
        job, start = self._workspace.job, self._start
        sanitize = isinstance(job.request, Verify) and job.request.sanitize and against is not None
        seed = self._second_seed if against else None
        trusted = start.files[start.cuda] if isinstance(start, Stitched) else None
        purpose = f"against {against}, checking" if against else "checking"
        raced = None
        if rival and rival.result.timing:
            raced = self._workspace.lay_out_rival(rival.id, rival.program, program)
        profiled = profiled and not job.serving.submodule
        request = Verify(sanitize, trusted, raced, KEEP_SECONDS, profiled=profiled)
        result = self._on_copy(purpose, name, program, request, seed)
        if result.profile:
            self.profiles[name] = result.profile
        return replace(result, profile=None)

    def profile(self, candidate: Candidate) -> Profile | None:
        """None without a GPU. A profiler's failure costs only its figures."""
        if candidate.result.device != "cuda":
            return None
        if self._workspace.job.serving.submodule:
            message = "A submodule's candidates are timed, but not profiled."
            self._session.note(Finding("not-profiled", "info", message))
            return None
        if (profile := self.profiles.get(candidate.id)) is None:
            request = Profiling(original=False)
            result = self._on_copy("profiling", candidate.id, candidate.program, request)
            if result.profile is None:
                why = result.findings[0].message if result.findings else "It gave no profile."
                self._session.note(Finding("not-profiled", "warning", f"Profiling failed. {why}"))
                return None
            profile = self.profiles[candidate.id] = result.profile
        self._session.note(*(Finding("profile-note", "info", note) for note in profile.notes))
        return profile

    def in_place(self, purpose: str) -> Result:
        """Verifies the user's own files, as they are on disk."""

        def run() -> dict[str, object]:
            job = replace(self._workspace.job, sandbox=True)
            result = run_job(self._session, self._runner, job, purpose)
            return {"purpose": purpose, "result": result.to_json()}

        return parse(Result, self._session.log.once("job", purpose, run)["result"])

    def only_what_is_built(self, program: Handwritten) -> Handwritten:
        """Without the sources that a copy does not really compile.

        Those would pass every check whatever a reply made of them. So each is broken once.
        """
        built, why = [], "It holds no __global__ function, in a string or in a file that it names."
        self._session.stage = "Finding the CUDA that is really built"
        for number, source in enumerate(program.sources):
            broken = program.with_text(source, f"#error {_CANARY}\n{program.text_of(source)}")
            result = self._on_copy("probing", f"probe-{number + 1}", broken, Verify())
            if result.correct is False and any(_CANARY in f.message for f in result.findings):
                built.append(source)
            elif result.correct:
                why = f"A copy of it does not compile its own {source[0]}. Use a relative path."
            else:
                why = f"A copy of it in another folder fails: {result.findings[0].message}"
        if not built:
            entry = self._workspace.candidate.path
            message = f"{entry.name} has no CUDA that Stitch can change. {why}"
            raise JobError.of(Status.BAD_INPUT, "no-cuda", message, entry)
        return replace(program, sources=tuple(built))
