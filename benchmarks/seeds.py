"""Stitches six honest programs, and verifies each on many seeds. Any other verdict is a fault.

usage: python benchmarks/seeds.py [--seeds 100] [--first 1] [--jobs CORES] [NAME ...]

With CUDA_VISIBLE_DEVICES set to nothing, the kernels run on the CPU and all cores work at once.
On a GPU each verdict also waits for its turn at the timer.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import Job, Precision, Result, Run, Settings, Target, Verify
from stitch_agents.jobs.workers.pool import Pool

HERE = Path(__file__).resolve().parent
PRECISIONS: dict[str, Precision] = {
    **dict.fromkeys(("demo", "critic", "decoder", "attention", "recurrent"), "match"),
    "classifier": "fast",
}


def stitching(name: str, out: str) -> Job:
    models = str(HERE / "seed_models.py")
    target, inputs = Target(models, name.title()), Target(models, name)
    is_demo = name == "demo"
    return Job(
        Run(survey=False, timed=False),
        Target(str(HERE.parent / "examples" / "residual_net.py")) if is_demo else target,
        out,
        Settings(inputs=None if is_demo else inputs),
        out=out,
        precision=PRECISIONS[name],
    )


def complaint(name: str, result: Result) -> str:
    first = result.findings[0]
    return f"{name}, seed {result.seed}: {result.status.name} [{first.code}] {first.message}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PRECISIONS))
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    began, passed = time.monotonic(), Counter(dict.fromkeys(options.names, 0))

    with (
        tempfile.TemporaryDirectory(prefix="stitch-") as out,
        Pool() as pool,
        ThreadPoolExecutor(options.jobs) as threads,
    ):

        def verdict(job: Job) -> Result:
            return pool.start(job).wait()

        jobs = {name: stitching(name, out) for name in options.names}
        for name, result in zip(jobs, threads.map(verdict, jobs.values()), strict=True):
            if not result.correct:
                sys.exit(complaint(name, result))
        seeds = range(options.first, options.first + options.seeds)
        cases = [(name, seed) for seed in seeds for name in jobs]
        checks = (replace(jobs[name], request=Verify(), seed=seed) for name, seed in cases)
        results = zip(cases, threads.map(verdict, checks), strict=True)
        for done, ((name, _), result) in enumerate(results, 1):
            passed[name] += bool(result.correct)
            if not result.correct:
                print(complaint(name, result), flush=True)
            if done % (10 * len(jobs)) == 0 or done == len(cases):
                counts = ", ".join(f"{name} {count}" for name, count in passed.items())
                where, seconds = result.gpu or "the CPU", time.monotonic() - began
                summary = f"Correct on {where}, of {done // len(jobs)} seeds: {counts}"
                print(f"{summary} ({seconds:.0f} s)", flush=True)
    return int(passed.total() < len(cases))


if __name__ == "__main__":
    sys.exit(main())
