"""What an iteration of `stitch optimize` costs, apart from the language model.

usage: python benchmarks/iteration.py MODEL.py [--count 3] [--pause 15]

Each iteration adds a line to one kernel, which no build has seen, in place of a reply. It is
checked, raced and profiled as a reply would be. The second check, which only a faster program
gets, is timed apart. As in a run, the worker gets ready during the pause that stands for the model,
and what is left of that counts. MODEL.py is stitched first if it has no generated module.
"""

import argparse
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.coder.tasks import Lead
from stitch_agents.jobs import Job, Target, Verify
from stitch_agents.jobs.runners.local import LocalRunner
from stitch_agents.jobs.workers.pool import Pool
from stitch_agents.llm.messages import Reply
from stitch_agents.llm.records import Options
from stitch_agents.llm.session import Session
from stitch_agents.optimize import opening
from stitch_agents.verifier.selection import Selection
from stitch_runtime.source.definitions import definitions


def edit(run: opening.Begun, number: int) -> tuple[Lead, Reply]:
    program = run.start.program
    assert isinstance(program, Stitched)
    kernels = [
        (piece, steps)
        for piece in definitions(program.files[program.cuda])
        if piece.is_kernel and (steps := program.resolve(piece.name or ""))
    ]
    kernel, steps = kernels[number % len(kernels)]
    line = f"  if (blockIdx.z == {2**16 + time.time_ns() % 2**30}) __threadfence();\n"
    code = kernel.text.removesuffix("}") + line + "}"
    return Lead(run.start, (*steps,), "optimize"), Reply(f"```cuda\n{code}\n```")


def iterate(run: opening.Begun, selection: Selection, number: int) -> None:
    began = time.perf_counter()
    entry = selection.enter(f"e{number}", *edit(run, number), profiled=True)
    if not (entry.is_correct and entry.candidate):
        raise SystemExit(entry.evidence)
    profile = run.evaluator.profile(entry.candidate)
    first = time.perf_counter() - began
    selection.challenge(entry)
    second, tool = time.perf_counter() - began - first, profile.tool if profile else "none"
    print(f"check, race and profile ({tool}): {first:.1f} s; second check: {second:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--count", type=int, default=3, help="how many iterations")
    parser.add_argument("--pause", type=float, default=15, help="seconds for each reply")
    parser.add_argument("--stages", action="store_true", help="print when each stage begins")
    given, began = parser.parse_args(), time.perf_counter()

    def say(stage: str) -> None:
        if given.stages:
            print(f"  {time.perf_counter() - began:6.1f} s  {stage}")

    source = given.model.resolve()
    job = Job(Verify(), Target(str(source)), str(source.parent))
    with Pool() as pool, tempfile.TemporaryDirectory() as folder:
        log, options = opening.open_log(job, None, Options(log=folder))
        with closing(log):
            session = Session(options, log, say, threading.Event())
            run = opening.begin(session, LocalRunner(pool), job)
            parts = (session, run.workspace, run.evaluator, run.start)
            selection = Selection(*parts, frozenset(), lambda _: None)
            with run.evaluator.getting_ready(run.start, profiled=True):
                for number in range(given.count):
                    time.sleep(given.pause)
                    iterate(run, selection, number)
            for finding in dict.fromkeys(session.findings):
                print(finding.message)


if __name__ == "__main__":
    main()
