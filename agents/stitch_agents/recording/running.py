"""Runs a user's program with the recorder in it, and keeps what that saw. Free of torch."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from stitch_agents.jobs import Finding, JobError, Status, Target, parse
from stitch_agents.jobs.files import fingerprint, keep_copy, module_name
from stitch_agents.jobs.settings import recorded_inputs
from stitch_agents.profiling.programs import INTERRUPTED, install_startup
from stitch_agents.recording.records import VARIABLE, Recording, Request
from stitch_runtime.support import write_atomically

Launch = Callable[[Sequence[str]], int]
"""Runs a command, and returns its exit status."""


def _failure(target: Target, status: int, problem: str | None) -> JobError:
    if problem:
        message = (
            f"{target.name}'s arguments cannot be recorded: {problem}. "
            f"Write a function get_inputs_for_{target.name}() that returns (module, args)."
        )
    elif status:
        message = f"The program exited with status {status} before it called {target.name}."
    else:
        message = f"The program never constructed and called {target.path.name}'s {target.name}."
    return JobError.of(Status.BAD_INPUT, "not-recorded", message, target.file)


def record(target: Target, command: Sequence[str], launch: Launch) -> tuple[Recording, int]:
    """With the program's exit status. Raises `JobError` unless it called the class."""
    if not shutil.which(command[0]):
        raise JobError.of(Status.BAD_INPUT, "usage", f"There is no program {command[0]}.")
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch:
        path = install_startup(Path(scratch, "startup"))
        request = Request(target.file, target.name or "", module_name(target.path), scratch)
        settings = {
            "PYTHONPATH": path,
            "STITCH_STARTUP": f"{__package__}.startup",
            "TORCHDYNAMO_DISABLE": "1",  # a compiled model calls no module
            VARIABLE: json.dumps(asdict(request)),
        }
        status = launch(["env", *(f"{k}={v}" for k, v in settings.items()), *command])
        files = Path(scratch).glob("*.json")
        found = [parse(Recording, json.loads(file.read_bytes())) for file in files]
    best = max(found, key=lambda recording: len(recording.text), default=Recording())
    if not best.text:
        raise _failure(target, status, best.problem)
    return best, status


def keep(target: Target, recording: Recording, status: int) -> list[Finding]:
    """Writes it where every later job finds it, and returns what the user should know of it."""
    path, data = recorded_inputs(target), recording.text.encode()
    notes = [f"{target.name}'s real calls are recorded in {path.name}."]
    try:
        if path.exists() and fingerprint(path) != fingerprint(data):
            notes[0] += f" The one before is {keep_copy(path).name}."
        write_atomically({path: data})
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, target.file) from error
    if status not in (0, *INTERRUPTED):
        notes.append(f"The program exited with status {status}, so later calls are missing.")
    if recording.wants_gradients:
        notes.append("Every call wanted gradients. The CUDA runs only under torch.no_grad().")
    if recording.other_forms:
        notes.append(
            "Some calls differ from the recorded ones in more than sizes, such as in the "
            "constructor's arguments or the mode. They will run in PyTorch."
        )
    return [
        Finding("recorded", "info", notes[0], os.fspath(path), 1),
        *(Finding("partly-recorded", "warning", note, os.fspath(path), 1) for note in notes[1:]),
    ]
