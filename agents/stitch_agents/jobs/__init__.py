"""Jobs and their results, and the processes that carry them out. Free of torch."""

from stitch_agents.jobs.findings import Finding, JobError, Severity, Status
from stitch_agents.jobs.parsing import parse
from stitch_agents.jobs.requests import (
    Bench,
    Build,
    Bundle,
    DeclaredPair,
    Describe,
    Job,
    Precision,
    Profiling,
    Request,
    Rival,
    Run,
    Serving,
    Settings,
    Verify,
)
from stitch_agents.jobs.results import EditedSteps, Gain, Measured, Result, Speedup, Timing
from stitch_agents.jobs.targets import Target

__all__ = [
    "Bench",
    "Build",
    "Bundle",
    "DeclaredPair",
    "Describe",
    "EditedSteps",
    "Finding",
    "Gain",
    "Job",
    "JobError",
    "Measured",
    "Precision",
    "Profiling",
    "Request",
    "Result",
    "Rival",
    "Run",
    "Serving",
    "Settings",
    "Severity",
    "Speedup",
    "Status",
    "Target",
    "Timing",
    "Verify",
    "parse",
]
