"""Jobs and their results, and the processes that carry them out. Free of torch."""

from stitch_agents.jobs.findings import Finding, JobError, Severity, Status
from stitch_agents.jobs.parsing import parse
from stitch_agents.jobs.requests import (
    Bench,
    Build,
    DeclaredPair,
    Describe,
    Job,
    Precision,
    Profiling,
    Request,
    Run,
    Serving,
    Settings,
    Verify,
)
from stitch_agents.jobs.results import Measured, Result, Timing
from stitch_agents.jobs.targets import Target

__all__ = [
    "Bench",
    "Build",
    "DeclaredPair",
    "Describe",
    "Finding",
    "Job",
    "JobError",
    "Measured",
    "Precision",
    "Profiling",
    "Request",
    "Result",
    "Run",
    "Serving",
    "Settings",
    "Severity",
    "Status",
    "Target",
    "Timing",
    "Verify",
    "parse",
]
