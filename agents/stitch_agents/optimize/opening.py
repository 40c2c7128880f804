"""How a run begins: its log, the original's graph, and the verified program that it starts from."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from stitch_agents.coder.edits.handwritten import Handwritten
from stitch_agents.coder.edits.program import Files, Program, RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.edits.workspace import Workspace, declared_pair
from stitch_agents.coder.tasks import Candidate
from stitch_agents.jobs import (
    Describe,
    Finding,
    Job,
    JobError,
    Result,
    Run,
    Status,
    Target,
    Verify,
    parse,
)
from stitch_agents.jobs.graph import Graph
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.llm import log as logs
from stitch_agents.llm.choice import Models
from stitch_agents.llm.log import RunLog, Transcript
from stitch_agents.llm.prompts import Problem
from stitch_agents.llm.records import Options
from stitch_agents.llm.session import Session
from stitch_agents.verifier.evaluation import Evaluator, run_job
from stitch_runtime.record import source_hash

START = "start"
"""The id of the program that a run begins with."""
_BUDGETS = ("iterations", "seconds", "tokens")
_SHAPE = ("candidates", "repairs", "only", "from_scratch", "memory")
"""The options that decide which steps a run takes, so that a resumed one must keep them."""


class UnsoundStartError(Exception):
    """There is no verified program to start from."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.status)
        self.result = result


def check_same_module(job: Job, earlier: Transcript) -> None:
    for header in earlier.of("run")[:1]:
        if header["source"] != source_hash(job.target.path):
            message = (
                f"The run in {earlier.folder} was of {header['target']['file']} as it was then, "
                f"and the code in {job.target.path.name} differs."
            )
            raise JobError.of(Status.BAD_INPUT, "other-module", message, job.target.file)


def check_same_files(now: Files, earlier: Transcript) -> None:
    for start in earlier.of("start"):
        if start["files"].keys() != now.keys():
            message = f"The run in {earlier.folder} was of {', '.join(start['files'])}."
            raise JobError.of(Status.BAD_INPUT, "other-module", message)


def open_log(
    job: Job, models: Models | None, options: Options, earlier: Transcript | None = None
) -> tuple[RunLog, Options]:
    """With the options that hold for it. `earlier` is the run to replay."""
    folder = Path(options.log).resolve() if options.log else logs.new_folder().resolve()
    redact: Callable[[str], str] = models.endpoint.redact if models else str
    log = RunLog(folder, options.resume, redact)
    try:
        check_same_module(job, log)
        for header in log.of("run")[-1:]:
            was = header["options"] | {"only": tuple(header["options"]["only"])}
            lacking = [name for name in _BUDGETS if getattr(options, name) is None]
            options = replace(options, **{name: was[name] for name in (*_SHAPE, *lacking)})
        before = log if log.of("run") else earlier
        header = {
            "format": logs.FORMAT,
            "id": next((header["id"] for header in log.of("run")), secrets.token_hex(8)),
            "target": asdict(job.target),
            "source": source_hash(job.target.path),
            "options": {name: getattr(options, name) for name in (*_BUDGETS, *_SHAPE)},
            "spreads": before.spreads if before else not (options.only or options.from_scratch),
            "server": models and models.endpoint.address,
            "models": models and dict(models.names),
        }
        log.add("run", header)
    except BaseException:
        log.close()
        raise
    return log, options


def describe(session: Session, runner: Runner, job: Job) -> Graph:
    """Empty for the user's own pair, if its reference is a function or cannot be imported."""

    def run() -> dict[str, object]:
        result = run_job(session, runner, replace(job, request=Describe()), "Reading the module")
        if result.graph is None and job.candidate is None:
            raise UnsoundStartError(result)
        return {"graph": asdict(result.graph or Graph())}

    return parse(Graph, session.log.once("graph", "of the original", run)["graph"])


def with_candidate(job: Job) -> Job:
    """Its candidate is still None if that is the generated module."""
    declared = declared_pair(job)
    return replace(job, candidate=declared.candidate if declared else job.candidate)


def verified_start(session: Session, runner: Runner, job: Job, graph: Graph) -> tuple[Job, Result]:
    """The job that verifies the user's files, and its result. A missing one is stitched first."""
    wrapper = Path(job.out or job.target.path.parent, graph.wrapper)

    def run() -> dict[str, object]:
        is_missing = job.candidate is None and not wrapper.exists()
        asked = replace(job, request=Run() if is_missing else Verify())
        result = run_job(
            session, runner, asked, "Stitching" if is_missing else "Checking the start"
        )
        if not result.correct:
            raise UnsoundStartError(result)
        return {"purpose": "start", "result": result.to_json()}

    result = parse(Result, session.log.once("job", "start", run)["result"])
    named = job.candidate or Target(str(wrapper), graph.name)
    return replace(job, candidate=named, seen={}), result


@dataclass(frozen=True)
class Begun:
    problem: Problem
    workspace: Workspace
    evaluator: Evaluator
    start: Candidate


def _require_steps(program: Program, graph: Graph, file: str) -> None:
    try:
        units = program.units(graph)
    except RefusedError as error:
        raise JobError.of(Status.BAD_INPUT, "bad-pair", str(error), file) from error
    if not units:
        message = "The program has no step or kernel that could be replaced."
        raise JobError.of(Status.BAD_INPUT, "no-cuda", message, file)


def begin(session: Session, runner: Runner, job: Job, earlier: Transcript | None = None) -> Begun:
    """`earlier` is the run to replay. Raises `UnsoundStartError` unless the files pass."""
    log, graph = session.log, describe(session, runner, job)
    job, result = verified_start(session, runner, job, graph)
    workspace = Workspace(job, log.folder / "candidates")
    files = workspace.read()
    check_same_files(files, earlier or log)
    program = workspace.program(log.once("start", "files", lambda: {"files": files})["files"])
    if isinstance(program, Stitched):
        program = replace(program, spreads=log.spreads)
    evaluator = Evaluator(session, runner, workspace, program)
    if isinstance(program, Handwritten):
        if not result.coverage:
            message = "All of the work ran in PyTorch, so there is no CUDA to optimize."
            finding = Finding("no-coverage", "error", message, workspace.candidate.file, 1)
            raise UnsoundStartError(replace(result, status=Status.WRONG, findings=(finding,)))
        program = evaluator.only_what_is_built(program)
    _require_steps(program, graph, workspace.candidate.file)
    source = job.target.path.read_text("utf-8-sig", "replace")
    problem = Problem(source, graph, result.precision or "match", workspace.headers(program))
    return Begun(problem, workspace, evaluator, Candidate(START, program, result))


def steps_named(names: Sequence[str], program: Program, graph: Graph) -> tuple[str, ...]:
    """Each name is that of a step or of a kernel."""
    for name in (name for name in names if not program.resolve(name)):
        ids = [unit.id for unit in program.units(graph)]
        some = ", ".join(ids[:8]) + ", ..." * (len(ids) > 8)
        message = f"There is no step or kernel {name}. There are: {some}."
        raise JobError.of(Status.BAD_INPUT, "no-such-step", message)
    return tuple(dict.fromkeys(step for name in names for step in program.resolve(name)))
