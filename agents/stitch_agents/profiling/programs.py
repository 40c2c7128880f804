"""Profiles a user's whole program, with their terminal and their environment. Free of torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import stitch_profiles
from stitch_agents.jobs import Finding, JobError, Profiling, Result, Status, parse
from stitch_agents.jobs.driver import devices
from stitch_agents.profiling.findings import result_of
from stitch_agents.profiling.session import Session, largest_output
from stitch_profiles import marks
from stitch_profiles.estimate import estimate
from stitch_profiles.marks import Site
from stitch_profiles.records import Profile, ProfileError, Work
from stitch_profiles.sources import Workspace

INTERRUPTED = (-signal.SIGINT, 128 + signal.SIGINT)


def install_startup(folder: Path) -> str:
    """A PYTHONPATH that makes any Python mark its lines, even one that has no Stitch installed."""
    package = Path(stitch_profiles.__file__).parent
    folder.mkdir()
    (folder / package.name).symlink_to(package)
    shutil.copy(package / "startup" / "sitecustomize.py", folder)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def run_in_terminal(command: Sequence[str], quiet: bool) -> int:
    """Ctrl+C ends the program, and what it did until then still counts."""
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        sys.stdout.flush()
        return subprocess.run(command, stdout=2 if quiet else None).returncode
    finally:
        signal.signal(signal.SIGINT, before)


class _Program:
    def __init__(self, command: Sequence[str], path: str, quiet: bool) -> None:
        self._command, self._path, self._quiet = command, path, quiet
        self.status = 0
        """Of its first run."""

    def __call__(self, under: Sequence[str], request: dict[str, Any]) -> str:
        settings = [f"PYTHONPATH={self._path}", f"{marks.VARIABLE}={json.dumps(request)}"]
        command = [*under, "env", *settings, *self._command]
        if request["tool"] == "ncu":  # the user has seen its output once already
            log = Path(request["scratch"], "ncu.log")
            with log.open("wb") as file:
                subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
            return log.read_text(errors="replace")
        self.status = run_in_terminal(command, self._quiet)
        return ""


def _estimate(launch: _Program, folders: Sequence[Path], scratch: Path) -> Profile:
    launch([], {"tool": "estimate", "folders": list(map(str, folders)), "scratch": str(scratch)})
    written = largest_output(scratch, "estimate")
    counted = json.loads(written.read_text()) if written else []
    if not counted:
        raise ProfileError("There is no GPU here, and the program ran no PyTorch operator.")
    work = {Site(*site): parse(Work, fields) for site, fields in counted}
    return estimate(work, Workspace(folders), label="program")


def profile_program(
    command: Sequence[str], options: Profiling, report: Callable[[str], None], quiet: bool
) -> Result:
    """With `quiet`, what the program prints goes to stderr."""
    if not shutil.which(command[0]):
        raise JobError.of(Status.BAD_INPUT, "usage", f"There is no program {command[0]}.")
    on_gpu = bool(devices())
    if not on_gpu and (options.save or options.tool):
        message = "There is no GPU here, so nothing can be recorded."
        raise JobError.of(Status.UNDECIDED, "needs-gpu", message)
    scripts = [Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)]
    folders = [*(script.resolve().parent for script in scripts[:1]), Path.cwd()]
    with tempfile.TemporaryDirectory(prefix="stitch-") as name:
        scratch = Path(name)
        launch = _Program(command, install_startup(scratch / "startup"), quiet)
        session = Session(launch, folders, scratch, options, report, [], may_repeat=False)
        try:
            result = result_of(session.profile() if on_gpu else _estimate(launch, folders, scratch))
        except ProfileError as error:
            result = Result(Status.UNDECIDED, (Finding("no-profile", "warning", str(error)),))
    if launch.status in (0, *INTERRUPTED):
        return result
    failure = Finding("program-failed", "error", f"The program exited with status {launch.status}.")
    return replace(result, status=Status.BAD_INPUT, findings=(failure, *result.findings))
