"""The action "Stitch to CUDA": from a class that may lack example inputs to verified CUDA."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lsprotocol import types

from stitch_agents.jobs import Finding, JobError, Result, Run, Serving, Status
from stitch_agents.jobs.settings import recorded_inputs
from stitch_agents.recording.records import Recording
from stitch_runtime import cache
from stitch_runtime.errors import StitchError
from stitch_runtime.support import write_atomically
from stitch_server import wording
from stitch_server.lsp.activities import Activity
from stitch_server.lsp.board import Report, snapshot
from stitch_server.lsp.documents import saved_text
from stitch_server.lsp.jobs import example_owner
from stitch_server.lsp.runner import Runner
from stitch_server.lsp.scripts import record_from, say_how_to_use, scripts_using
from stitch_server.lsp.session import Session
from stitch_server.lsp.syntax.example_inputs import draft
from stitch_server.lsp.units import Unit

TITLE = "Stitch to CUDA"
ADD_INPUTS, GUESS, REPLACE = "Add it and stitch", "Guess", "Replace, and keep a copy"
MAX_DIFF_LINES = 8
_UNREACHED = ("no-module", "no-inputs")
"""A parent may name a class, and yet never construct or call it."""
_MENDABLE = ("unsaved", "no-such-file", "bad-module", "no-inputs", "cannot-capture", "bad-setting")


def _cause(result: Result) -> str | None:
    return result.findings[0].code if result.findings else None


def announce(session: Session, unit: Unit, result: Result) -> None:
    if result.correct:
        notes = (f.message for f in result.findings if f.code in ("edits-carried", "edits-kept"))
        session.client.say(" ".join([f"{unit.name}: {wording.brief(result)}.", *notes]))
        return
    parts = [finding.message for finding in result.findings[:1]]
    parts += [finding.message for finding in result.findings if finding.code == "draft-kept"]
    if unit.key in session.unfinished:
        parts.append("Stitching goes on when you save.")
    is_doubt = result.status == Status.UNDECIDED or _cause(result) in ("unsaved", "stale-pair")
    kind = types.MessageType.Warning if is_doubt else types.MessageType.Error
    session.client.say(" ".join([f"{unit.name}: {wording.verdict(result)}.", *parts]), kind)


def _show_diff(session: Session, about: Finding, diff: str) -> str:
    """Opens it from outside the workspace, and returns its first changed lines."""
    if diff:
        edited = Path(about.file or "")
        with suppress(OSError, StitchError):
            path = cache.folder("diffs") / cache.digest(str(edited)) / f"{edited.name}.diff"
            write_atomically({path: diff.encode(errors="replace")})
            session.client.open(path)
    changed = [line for line in diff.split("\n")[2:] if line.startswith(("+", "-"))]
    return "\n".join(changed[:MAX_DIFF_LINES] + ["…"] * (len(changed) > MAX_DIFF_LINES))


async def require_saved(session: Session, unit: Unit) -> None:
    """Jobs read files from disk. Raises `JobError` unless they are saved, or can be now."""
    await session.client.save(session.unsaved(unit))
    if not unit.target.path.is_file():
        raise JobError.of(Status.BAD_INPUT, "no-such-file", f"Save {unit.target.path.name} first.")
    session.unseen.update(session.unsaved(unit))
    for path in session.unsaved(unit):
        message = f"{path.name} has unsaved edits. Save it first."
        raise JobError.of(Status.BAD_INPUT, "unsaved", message, path)


async def offer_inputs(session: Session, activity: Activity) -> bool:
    """Whether an example-inputs function was added to the buffer."""
    unit = activity.unit
    path, project = unit.target.path, session.project()
    found, text = project.outline(path).classes.get(unit.name), project.read(path)
    if found is None or not session.client.can_insert:
        return False
    try:
        made = draft(project, (path, found), is_main=project.main_class(path) == found)
    except (SyntaxError, ValueError):
        return False  # the job will put the error on its line
    question = f"{unit.name} has no example inputs. Add {made.function}(), with these guesses?"
    if not await session.ask(activity, question, made.text, [ADD_INPUTS]):
        return False
    text = session.documents.text(path)
    if script := re.search(r"(?m)^if __name__ *==", text):
        at = types.Position(line=text.count("\n", 0, script.start()), character=0)
        return await session.client.insert(path, (at, f"{made.text}\n\n"))
    gap = "\n" * (3 - (len(text) - len(text.rstrip("\n"))))
    return await session.client.insert(path, (session.documents.end(path), gap + made.text))


class Stitcher:
    def __init__(self, session: Session, runner: Runner) -> None:
        self._session, self._runner = session, runner

    async def _add_inputs(self, activity: Activity) -> Recording | bool:
        """False if the user declines. Raises `JobError` while what was added is unsaved."""
        session, unit = self._session, activity.unit
        if scripts := await scripts_using(session, unit):
            question = f"{unit.name} has no example inputs. Record them from a real run?"
            detail = (
                f"{recorded_inputs(unit.target).name} will hold its constructor's arguments and "
                "its calls' shapes, and no weights or data."
            )
            if (choice := await session.ask(activity, question, detail, [*scripts, GUESS])) is None:
                return False
            if choice in scripts:
                return await record_from(session, activity, scripts[choice])
        before = saved_text(path := unit.target.path)
        if not await offer_inputs(session, activity):
            return False
        await session.client.save([path])
        if saved_text(path) == before:
            session.unseen.add(path)
            message = f"The example inputs are in {path.name}, unsaved."
            raise JobError.of(Status.BAD_INPUT, "unsaved", message, path)
        return True

    async def _write(self, activity: Activity, inputs: Recording | bool) -> Result:
        session, record = self._session, activity.unit.record
        fields: dict[str, Any] = {}
        fields["precision"] = record.precision if record else session.preferences.precision
        if isinstance(inputs, Recording):
            fields["serving"] = Serving(inputs.training, inputs.autocast)

        async def attempt(*, force: bool) -> Result:
            seen = {str(path): was for path, was in activity.files.items()}
            return await self._runner.execute(activity, TITLE, Run(force), seen=seen, **fields)

        await self._runner.prepare(activity, "stitching")
        # The job itself brings back any support file that is missing.
        activity.files = {path: was for path, was in activity.files.items() if was}
        result = await attempt(force=False)
        for finding in result.findings[:1] if _cause(result) == "hand-edited" else ():
            question = wording.for_editor(finding.message)
            detail = _show_diff(session, finding, result.diff)
            if await session.ask(activity, question, detail, [REPLACE]):
                return await attempt(force=True)
        return result

    async def _post(self, activity: Activity, result: Result) -> None:
        session, files = self._session, activity.files
        if result.correct and result.files:
            wrapper = Path(result.files["module"]).resolve()
            await session.index.update({wrapper})
            activity.unit = session.index.find(activity.unit.key) or activity.unit
            read = files.keys() & activity.unit.files - activity.unit.outputs
            files = snapshot(activity.unit.files) | {path: files[path] for path in read}
            # This result is not about a file that was edited after it was written.
            files |= {Path(file): was for file, was in result.written.items()}
            session.client.open(Path(result.files["cuda"]).resolve())
        activity.files = files
        self._runner.post(report := Report(activity.unit, result, files))
        if report.draft:
            session.client.open(report.draft)

    async def stitch(self, activity: Activity) -> Result:
        """What the user can mend in the original is taken up again when they save."""
        session, key = self._session, activity.unit.key
        session.unfinished.pop(key, None)
        inputs: Recording | bool = True
        is_first = activity.unit.record is None
        try:
            unit = activity.unit = await session.index.describe(activity.unit)
            await require_saved(session, unit)
            owner = example_owner(unit, session.roots())
            inputs = owner is not None or await self._add_inputs(activity)
            result = await self._write(activity, inputs)
            is_unreached = owner not in (None, unit.target) and _cause(result) in _UNREACHED
            if is_unreached and unit.record is None:
                activity.files = {}  # the save that follows is the action's own
                if inputs := await self._add_inputs(activity):
                    result = await self._write(activity, inputs)
        except JobError as error:
            result = Result(error.status, error.findings)
            activity.files = snapshot(activity.unit.files)
        if _cause(result) == "hand-edited":
            session.client.say("Your edits stay, and nothing was stitched.")
            return result
        if _cause(result) != "unsaved":
            await self._post(activity, result)
        if inputs and _cause(result) in _MENDABLE and not result.files:
            session.unfinished[key] = activity.unit
        if is_first and result.correct and activity.unit.record:
            verdict = f"{activity.unit.name}: {wording.brief(result)}."
            recording = inputs if isinstance(inputs, Recording) else None
            await say_how_to_use(session, activity, verdict, recording)
        elif not (activity.is_automatic and key in session.unfinished):
            announce(session, activity.unit, result)
        return result
