"""Profiles modules and their pairs, and sets each run's kernel time beside that of `nsys stats`.

Needs a GPU and nsys. Stitch each file first, with `stitch run`.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from stitch_agents.jobs import parse
from stitch_agents.jobs.nvidia_tools import find_tool
from stitch_profiles.records import Profile


def nsys_ms(report: Path, label: str) -> float:
    """The kernel time in each of this run's measured calls, as Nsight Systems itself adds it up."""
    command = [str(find_tool("nsys")), "stats", "--quiet", "--report=nvtx_kern_sum", "--format=csv"]
    text = subprocess.run(
        [*command, str(report)], capture_output=True, text=True, check=True
    ).stdout
    table = csv.DictReader(text[text.index("NVTX Range") :].splitlines())
    rows = [row for row in table if row["NVTX Range"].endswith(f"stitch:call {label}")]
    return sum(float(row["Total Time (ns)"]) for row in rows) / int(rows[0]["NVTX Inst"]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for file in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.nsys-rep")
            command = ["profile", str(file), "--kernels=0", f"--save={report}", "--json"]
            done = subprocess.run(
                [sys.executable, "-m", "stitch_server", *command], capture_output=True
            )
            result = json.loads(done.stdout)
            if not result["profile"]:
                sys.exit(f"{file}: {result['findings'][0]['message']}")
            profile = parse(Profile, result["profile"])
            if not profile.run("stitched"):
                sys.exit(f"{file} has no generated module that runs. {' '.join(profile.notes)}")
            for run in profile.runs:
                theirs = nsys_ms(report, run.label)
                print(
                    f"{file.name} {run.label} on {result['gpu']}: {run.attributed:.2%} on a line; "
                    f"{run.kernel_ms:.4f} ms of kernels against {theirs:.4f} ms by nsys stats "
                    f"({run.kernel_ms / theirs - 1:+.2%}); a call takes {run.ms:.3f} ms, and "
                    f"{run.recorded_ms or run.ms:.3f} ms under nsys"
                )


if __name__ == "__main__":
    main()
