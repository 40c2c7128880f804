"""Exports problems for KernelBench, and has KernelBench's own evaluator judge the files.

PYTHONPATH=KernelBench/src python benchmarks/kernelbench_evaluator.py KernelBench/*/level3/9_*.py
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stitch_agents.jobs import Job, Run, Serving, Target
from stitch_agents.jobs.workers.pool import Pool

TOLERANCES = (1e-2, 1e-4)
TRIALS = 5
CAUSES = ("compilation_error", "runtime_error", "max_difference", "correctness_issue")


def evaluate(problem: Path, exported: Path) -> str:
    """A call that would run the original raises instead."""
    os.environ["STITCH_STRICT"] = "1"
    evaluator: Any = importlib.import_module("kernelbench.eval")
    verdicts = []
    for tolerance in TOLERANCES:
        evaluator.get_tolerance_for_precision = lambda _, tolerance=tolerance: tolerance
        result = evaluator.eval_kernel_against_ref(
            problem.read_text(), exported.read_text(), num_correct_trials=TRIALS
        )
        cause = next(filter(None, map(result.metadata.get, CAUSES)), None)
        verdicts.append(
            f"at {tolerance:g} {'accepted' if result.correctness else f'refused {cause}'}"
        )
    return ", ".join(verdicts)


def judge(pool: Pool, problem: Path, out: str) -> None:
    request = Run(kernelbench=True, survey=False, timed=False, tuned=False)
    job = Job(request, Target(str(problem)), out, out=out, serving=Serving(training=True))
    result = pool.start(job).wait()
    verdict = "; ".join(finding.message for finding in result.findings)
    if exported := (result.files or {}).get("kernelbench"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            verdict = process.submit(evaluate, problem, Path(exported)).result()
    print(f"{problem.stem}: correct {result.correct}, {verdict}", flush=True)


def main() -> None:
    problems = [Path(argument).resolve() for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as out, Pool() as pool, ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda problem: judge(pool, problem, out), problems))


if __name__ == "__main__":
    main()
