"""The user's own scripts and tests: recording a class from one, and making it use the CUDA."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lsprotocol import types

from stitch_agents.jobs import JobError, Status
from stitch_agents.jobs.files import module_name, package_root, project_files
from stitch_agents.recording.records import Recording
from stitch_server import usage
from stitch_server.lsp.activities import Activity
from stitch_server.lsp.documents import saved_text
from stitch_server.lsp.session import Session
from stitch_server.lsp.syntax.project import Project
from stitch_server.lsp.units import Unit
from stitch_server.threads import in_thread

MAX_FILES, MAX_SCRIPTS = 2000, 3
INSERT = "Insert them"


def _is_test(path: Path) -> bool:
    return path.stem.startswith("test_") or path.stem.endswith("_test")


def _is_users_python(name: str) -> bool:
    return name.endswith(".py") and not name.endswith(("_cuda.py", "_inputs.py"))


def find_scripts(source: Path, workspace: Path, roots: Sequence[Path]) -> list[Path]:
    project = Project(saved_text, roots)
    importers = defaultdict[Path, list[Path]](list)
    for path in islice(project_files(workspace, _is_users_python), MAX_FILES):
        for imported in project.direct_imports(path):
            importers[imported].append(path)
    users = dict.fromkeys(waiting := [source])
    for path in waiting:
        waiting += (further := [other for other in importers[path] if other not in users])
        users |= dict.fromkeys(further)

    def is_script(path: Path) -> bool:
        is_top = not importers[path] and path != source and package_root(path) == path.parent
        return is_top or _is_test(path) or "__main__" in project.read(path)

    # Nobody wants to wait for a training run.
    return sorted(filter(is_script, users), key=lambda p: ("train" in p.stem, _is_test(p)))


async def scripts_using(session: Session, unit: Unit) -> dict[str, Path]:
    """A few that import the unit's file, directly or not, by the title of the offer to run each."""
    workspace = session.workspace_of(unit.target.path)
    found = await asyncio.to_thread(find_scripts, unit.target.path, workspace, session.roots())
    return {f"Run {path.relative_to(workspace)}": path for path in found[:MAX_SCRIPTS]}


def _command(script: Path) -> list[str]:
    if _is_test(script):
        return [sys.executable, "-m", "pytest", "-q", str(script)]
    if (root := package_root(script)) == script.parent:
        return [sys.executable, str(script)]
    # Only the module's name lets its relative imports work, and the package may not be installed.
    path = f"import runpy, sys; sys.path.insert(0, {str(root)!r})"
    start = f"runpy.run_module({module_name(script)!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"{path}; {start}"]


class _Run:
    """Of a script, in a process group of its own. Its output must stay off the protocol's pipe."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_cancelled, self.output = folder, False, ""

    def cancel(self) -> None:
        self._is_cancelled = True

    def __call__(self, command: Sequence[str]) -> int:
        environment = {k: v for k, v in os.environ.items() if k != "OPENAI_API_KEY"}
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.returncode is None and not self._is_cancelled:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            if process.returncode is None:  # as Ctrl+C would, so that it can finish a write
                os.killpg(process.pid, signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(3)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(max(log.seek(0, os.SEEK_END) - 4000, 0))
            self.output = log.read().decode(errors="replace").strip()
        return process.wait()


async def record_from(session: Session, activity: Activity, script: Path) -> Recording:
    """Raises `JobError` unless the script called the unit's class."""
    from stitch_agents.recording.running import keep, record  # it would slow every start

    target, client = activity.unit.target, session.client
    await client.save([script] * session.documents.is_unsaved(script))
    run = _Run(session.workspace_of(target.path))
    try:
        async with client.progress(f"Run {script.name}", activity.cancel):
            found = await in_thread(lambda: record(target, _command(script), run), run.cancel)
    except JobError as error:
        last = run.output.rpartition("\n")[2][:200] if "exited" in str(error) else ""
        message = f"{script.name}: {error} {last}".strip()
        line = session.project().outline(target.path).line_of(target.name) + 1
        raise JobError.of(Status.BAD_INPUT, "not-recorded", message, target.file, line) from error
    finally:
        client.log(f"{script.name} printed:\n{run.output}")
    for note in keep(target, *found):
        if note.severity == "warning":
            client.say(note.message, types.MessageType.Warning)
    return found[0]


async def say_how_to_use(
    session: Session, activity: Activity, verdict: str, recording: Recording | None
) -> None:
    """After a first success. Where the script that makes the model is known, offers to edit it."""
    unit, client, documents = activity.unit, session.client, session.documents
    assert unit.wrapper and unit.record
    workspace = session.workspace_of(unit.target.path)
    said = f"{verdict} It takes {usage.shapes(unit.record)}."
    for site in recording.sites if recording and client.can_insert else ():
        script = Path(site.file)
        is_own = script.is_relative_to(workspace) and "site-packages" not in script.parts
        text = documents.text(script) if is_own and documents.shows_saved(script) else ""
        if not (
            edits := usage.insertions(text, site, unit.wrapper, is_imported=script in unit.files)
        ):
            continue
        question = f"{said} With these lines, {script.name} runs the CUDA."
        detail = "".join(edit.text.lstrip() for edit in edits)
        if (
            await session.ask(activity, question, detail, [INSERT])
            and documents.text(script) == text
        ):
            await client.insert(script, *((types.Position(e.after, 0), e.text) for e in edits))
            await client.save([script])
        return
    client.say(f"{said} To use it: {'; '.join(usage.lines(unit.wrapper, workspace))}")
