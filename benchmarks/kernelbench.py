"""Stitches KernelBench problems and times each beside stock PyTorch. See docs/performance.md.

python benchmarks/kernelbench.py KernelBench/level3 1 4 8 --out results
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stitch_agents.jobs import Job, Result, Target
from stitch_agents.workers.pool import Pool

PEERS = ("eager", "eager_graph", "compile", "compile_frozen_graph")


def stitch_all(problems: list[Path], out: Path, jobs: int) -> dict[Path, Result]:
    with Pool() as pool, ThreadPoolExecutor(jobs) as threads:

        def stitch(problem: Path) -> Result:
            began = time.monotonic()
            job = Job("run", Target(str(problem)), str(out), out=str(out), force=True)
            result = pool.start(job).wait()
            figures = f"error {result.error} of {result.bound}, coverage {result.coverage}"
            seconds = time.monotonic() - began
            lines = [f"{problem.stem}: correct {result.correct}, {figures}, {seconds:.0f} s"]
            lines += [f"  {finding.code}: {finding.message}" for finding in result.findings]
            print("\n".join(lines), file=sys.stderr, flush=True)
            return result

        return dict(zip(problems, threads.map(stitch, problems), strict=True))


def time_all(results: dict[Path, Result]) -> dict[Path, dict[str, float]]:
    """All problems compile at once, and are then timed one at a time."""
    script = Path(__file__).with_name("peers.py")
    processes = {
        problem: subprocess.Popen(
            [sys.executable, script, problem, result.files["module"]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for problem, result in results.items()
        if result.correct and result.files
    }
    ready = [
        p for p, process in processes.items() if process.stdout and "ready\n" in process.stdout
    ]
    replies = {problem: processes[problem].communicate("\n")[0] for problem in ready}
    return {
        problem: json.loads(reply.splitlines()[-1]) for problem, reply in replies.items() if reply
    }


def table(results: dict[Path, Result], times: dict[Path, dict[str, float]]) -> str:
    head = ["Problem", "Error", "Bound", "Coverage", "Stitch", *PEERS, "x eager", "x best"]
    rows = [head, ["---"] * len(head)]
    ratios = []
    for problem, result in results.items():
        taken = times.get(problem, {})
        if not {"stitch", "eager"} <= taken.keys():
            rows.append([problem.stem, "failed", *[""] * (len(head) - 2)])
            continue
        best = min(taken[peer] for peer in PEERS if peer in taken)
        ratios.append((taken["eager"] / taken["stitch"], best / taken["stitch"]))
        figures = [f"{result.error:.1e}", f"{result.bound:.1e}", f"{result.coverage:g}"]
        figures += [
            f"{taken[name]:.3f}" if name in taken else "failed" for name in ("stitch", *PEERS)
        ]
        rows.append([problem.stem, *figures, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    if len(ratios) == len(results):  # a mean over the survivors would flatter
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        rows.append(["Geometric mean", *[""] * (len(head) - 3), *means])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a level of KernelBench")
    parser.add_argument("numbers", nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="for the pairs and results.json")
    parser.add_argument("--jobs", type=int, default=4, help="problems to stitch at once")
    parser.add_argument("--no-peers", action="store_true", help="stitch and verify only")
    options = parser.parse_args()
    problems = [
        path.resolve() for n in options.numbers for path in options.folder.glob(f"{n}_*.py")
    ]
    if len(problems) != len(options.numbers):
        parser.error(f"{options.folder} does not hold one problem for each number")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    results = stitch_all(problems, out, options.jobs)
    has_gpu = any(result.gpu for result in results.values())
    times = time_all(results) if has_gpu and not options.no_peers else {}
    report = {p.stem: {**result.to_json(), "ms": times.get(p)} for p, result in results.items()}
    (out / "results.json").write_text(json.dumps(report, indent=1))
    if times:
        print(f"{next(iter(results.values())).gpu}, milliseconds\n\n{table(results, times)}")


if __name__ == "__main__":
    main()
