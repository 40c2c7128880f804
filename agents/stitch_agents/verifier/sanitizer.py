"""Repeats a call under compute-sanitizer, whose findings land on `.cu` lines."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stitch_agents.jobs import Finding, JobError
from stitch_agents.jobs.nvidia_tools import find_tool
from stitch_agents.verifier.candidate import Candidate
from stitch_agents.verifier.compiler_output import has_only_library_races, sanitizer_findings
from stitch_agents.verifier.judge import Judge
from stitch_runtime.build import read_sources

Start = Callable[[Sequence[str], dict[str, str]], Candidate]

_ENVIRONMENT = {
    # With PyTorch's pooled memory, an overrun lands in a neighbour and goes unseen.
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "NVCC_APPEND_FLAGS": "-lineinfo",
}


def sanitize(start: Start, judge: Judge, first: Candidate) -> list[Finding]:
    """What memcheck finds in the judge's last call, or else racecheck."""
    where, tool_path = first.where, find_tool("compute-sanitizer")
    if tool_path is None or judge.last is None:
        return [Finding("not-sanitized", "warning", "compute-sanitizer was not found.", *where)]
    trial, inputs = judge.last
    main = Path(where[0])
    sources = [*read_sources(main), *sorted(main.parent.glob("*.cu"))]
    for tool, options in (("memcheck", ["--padding", "256"]), ("racecheck", [])):
        command = [str(tool_path), "--tool", tool, "--print-limit", "50"]
        command += ["--show-backtrace", "device"]
        candidate = start([*command, *options], _ENVIRONMENT)
        candidate.allowance *= 5
        with suppress(JobError):
            candidate.load(judge.example)
            judge.construct(candidate)
            judge.send_weights(candidate)
            candidate.ask("call", "", inputs, seed=0, layout=trial.layout, watch="none", state=[])
        log = candidate.finish().output
        if found := sanitizer_findings(log, tool, sources, where):
            return found
        # They are sorted out afterwards: --kernel-name-exclude makes those kernels crash.
        if has_only_library_races(log):
            message = "memcheck and racecheck found nothing, but for reports within cuBLASLt."
            return [Finding("sanitized", "info", message, *where)]
        if "SUMMARY: 0 " not in log or "Device not supported" in log:
            said = next((line for line in log.splitlines() if "Error" in line), "it gave no report")
            message = f"compute-sanitizer did not finish cleanly: {said.strip('= ')}"
            return [Finding("not-sanitized", "warning", message, *where)]
    return [Finding("sanitized", "info", "memcheck and racecheck found nothing.", *where)]
