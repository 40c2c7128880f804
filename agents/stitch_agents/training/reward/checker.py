"""Puts replies through the Verifier as the loop does, and never the same program twice."""

import json
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.language_model import read_code
from stitch_agents.jobs import Describe, Job, JobError, Result, Status, Verify, parse
from stitch_agents.jobs.data_dir import database
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.runners.relocation import moved_back
from stitch_agents.jobs.versions import code_version
from stitch_agents.llm.messages import Reply
from stitch_agents.training.folder import Example, Folder, bad_folder
from stitch_agents.training.own_code import restores
from stitch_agents.training.problems import Problem
from stitch_agents.verifier import paired
from stitch_agents.verifier.evaluation import FATAL
from stitch_runtime.cache import digest

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_SCHEMA = "CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, answer TEXT NOT NULL)"
_KEEP_SECONDS = 20
"""A worker's references serve the next reply of the same group."""
_LASTING = ("timeout", "needs-gpu")
"""Reasons to be undecided that lie in the program, and not in the machine's state."""
_OTHER_STREAM = re.compile("Stream|_stream")
"""Such code gets CUDA's usual work queues. In a single one, a race between streams could hide."""


@dataclass(frozen=True)
class Checked:
    """A reply, and all that was measured of it."""

    example: Example
    reply: Reply
    problem: Problem
    parent: Stitched
    code: str = ""
    refusal: str = ""
    program: Stitched | None = None
    steps: tuple[str, ...] = ()
    """What the example's steps have become."""
    result: Result | None = None
    """None if it was refused."""
    parent_result: Result | None = None
    """Only on a GPU."""

    @property
    def is_correct(self) -> bool:
        return bool(self.result and self.result.correct)

    @property
    def speedup(self) -> float | None:
        """Over eager PyTorch. Through the parent where they raced, so that all replies to one
        example share one timing of PyTorch, and its noise ranks none above another."""
        result, before = self.result, self.parent_result
        if result and result.gain and before and before.timing:
            return before.timing.speedup * paired.ratio_of(result.gain)
        return result.timing.speedup if result and result.timing else None

    @property
    def codes(self) -> set[str]:
        return {finding.code for finding in self.result.findings} if self.result else set()


@cache
def _verifier_version() -> str:
    own = code_version(
        "stitch_agents.verifier", "stitch_agents.coder.edits.screen", "stitch_runtime"
    )
    return digest(metadata.version("torch"), own)


def _answer(result: Result) -> tuple[str, bool]:
    """As the cache holds it, and whether it may."""
    is_decided = result.correct is not None or result.findings[0].code in _LASTING
    is_calm = result.timing is None or result.timing.reliable
    return json.dumps(result.to_json()), is_decided and is_calm


class Checker:
    """For any number of threads."""

    def __init__(self, folder: Folder, runner: Runner) -> None:
        self.folder, self._runner = folder, runner
        self.cancelled = threading.Event()
        self.jobs = 0
        """How many it has had to run."""
        self._problems: dict[str, Problem] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._spare_copies = list[Path]()
        self._gpu: str | None = None
        self._gpu_lock = threading.Lock()

    def side_by_side(self, work: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
        """The first failure ends the rest. There are threads to spare, for those that wait."""
        with ThreadPoolExecutor(2 * self._runner.slots + 6) as threads:
            try:
                return list(threads.map(work, items))
            except BaseException:
                self.cancelled.set()
                raise

    def run(self, job: Job) -> Result:
        """Raises if the failure says nothing of the job."""
        result = self._runner.run(job, cancelled=self.cancelled)
        if result.correct is None and result.findings[0].code in (*FATAL, "cancelled"):
            raise JobError(result.status, *result.findings)
        return result

    def once(self, key: str, make: Callable[[], tuple[str, bool]]) -> str:
        """`make` gives the answer, and whether to keep it."""
        path = self.folder.path / "cache.db"
        with self._locks.setdefault(key, threading.Lock()):
            with database(path, 1, _SCHEMA) as cached:
                row = cached.execute("SELECT answer FROM answers WHERE key = ?", [key]).fetchone()
            if row:
                return str(row[0])
            answer, is_lasting = make()
            if is_lasting:
                with database(path, 1, _SCHEMA) as cached:
                    cached.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", [key, answer])
            return answer

    def problem(self, example: Example) -> Problem:
        assert example.problem is not None
        if example.problem not in self._problems:
            if (problem := Problem.load(self.folder, example.problem)) is None:
                raise bad_folder(f"{self.folder.problems / example.problem} is missing.")
            self._problems[example.problem] = problem
        return self._problems[example.problem]

    def gpu(self, problem: Problem) -> str:
        """What the jobs run on now, which need not be what the data was made on. Empty for none."""
        with self._gpu_lock:
            if self._gpu is None:
                job = replace(problem.job, request=Describe())
                if not (result := self.run(job)).correct:
                    raise JobError(Status.UNDECIDED, *result.findings)
                self._gpu = result.gpu or ""
            return self._gpu

    @contextmanager
    def _copies(self) -> Iterator[Path]:
        """A folder for one check. It is used again, since it then holds the support headers."""
        try:
            path = self._spare_copies.pop()
        except IndexError:
            path = Path(tempfile.mkdtemp(prefix="check-", dir=self.folder.path))
            weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        yield path
        self._spare_copies.append(path)

    def _key(self, problem: Problem, *programs: Stitched) -> str:
        job = problem.job
        setting = f"{self.gpu(problem)} {job.precision} {job.settings.timeout}"
        return digest(_verifier_version(), setting, problem.id, *(p.digest for p in programs))

    def remember(self, problem: Problem, result: Result) -> None:
        """The verdict on its own program, from the job that has just stitched it."""
        self.once(self._key(problem, problem.program), lambda: _answer(result))

    def verify(self, problem: Problem, program: Stitched, rival: Stitched | None = None) -> Result:
        def run() -> tuple[str, bool]:
            self.jobs += 1
            with self._copies() as copies:
                workspace = problem.workspace(copies)
                job = workspace.lay_out("reply", program)
                if _OTHER_STREAM.search(program.files[program.cuda]):
                    job = replace(job, settings=replace(job.settings, environment={}))
                raced = workspace.lay_out_rival("parent", rival, program) if rival else None
                trusted = problem.program.files[program.cuda]
                request = Verify(trusted_cuda=trusted, rival=raced, keep_seconds=_KEEP_SECONDS)
                result = self.run(replace(job, request=request, sandbox=True))
                result = moved_back(result, workspace.folder_of("reply"), workspace.root)
            return _answer(result)

        key = self._key(problem, program, *filter(None, [rival]))
        return parse(Result, json.loads(self.once(key, run)))

    def _beside_own(self, problem: Problem, program: Stitched) -> Result:
        """Its verdict, and on a GPU its race with the built-in Coder's program."""
        own = problem.program
        return self.verify(problem, program, None if program == own else own)

    def check(self, example: Example, reply: Reply) -> Checked:
        problem = self.problem(example)
        checked = Checked(example, reply, problem, parent := problem.program_with(example.cuda))
        try:
            checked = replace(checked, code=read_code(reply.answer, reply.is_cut_short))
            program, steps = parent.changed(example.steps, checked.code, example.blank)
        except RefusedError as refusal:
            return replace(checked, refusal=str(refusal))
        before = self._beside_own(problem, parent) if self.gpu(problem) else None
        if restores(problem.program, program, steps, checked.code):  # whose verdict is known
            gain = paired.inverse(before.gain) if before and before.gain else None
            result = replace(self.verify(problem, problem.program), gain=gain)
        else:
            result = self.verify(problem, program, parent if before and before.timing else None)
        return replace(checked, program=program, steps=steps, result=result, parent_result=before)

    def check_all(self, replies: Sequence[tuple[Example, Reply]]) -> list[Checked]:
        """A problem's replies take turns in one slot, where its references are kept.

        A thread that finds no problem untouched joins the one with the most replies left.
        """
        waiting: dict[str | None, list[int]] = {}
        for number, (example, _) in enumerate(replies):
            waiting.setdefault(example.problem, []).append(number)
        untouched, done = sorted(waiting.values(), key=len), dict[int, Checked]()
        lock = threading.Lock()

        def take(numbers: list[int]) -> tuple[list[int], int | None]:
            with lock:
                if not numbers:
                    numbers = untouched.pop() if untouched else max(waiting.values(), key=len)
                return numbers, numbers.pop(0) if numbers else None

        def work(_: int) -> None:
            numbers, number = take([])
            while number is not None:
                done[number] = self.check(*replies[number])
                numbers, number = take(numbers)

        self.side_by_side(work, range(min(self._runner.slots, len(replies))))
        return [done[number] for number in range(len(replies))]
