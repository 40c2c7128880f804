"""Moves a draft into the user's folder: as their module if it passed, else only to be read."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from stitch_agents.coder import kernelbench
from stitch_agents.coder.carrying import Edits, keep_base
from stitch_agents.coder.compiler import Draft, wrapper_path
from stitch_agents.jobs import Finding, JobError, Result, Run, Status
from stitch_agents.jobs.files import edited_files, fingerprint, keep_copy
from stitch_agents.jobs.runners.relocation import moved_back
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import ModelUnderTest
from stitch_runtime import support

Review = Callable[[Draft], Result]

FAILED = ".failed"
"""Ends the names of a draft's files, so that nothing imports or builds them."""


def _failed(path: Path) -> Path:
    return path.with_name(path.name + FAILED)


def _refusal(path: Path, fate: str) -> Finding:
    message = (
        f"{path.name} has hand edits, which {fate}. "
        "Pass --force to go ahead and keep a copy, or --out to write elsewhere."
    )
    return Finding("hand-edited", "error", message, str(path), 1)


class Publisher:
    """Raises at once if the module could not be written without losing something."""

    def __init__(self, context: Context, request: Run, model: ModelUnderTest) -> None:
        self._request, self._model, job = request, model, context.job
        self._report = context.report
        self._wrapper = wrapper_path(job, model)
        self._cuda = self._wrapper.with_suffix(".cu")
        self._export = kernelbench.path_of(self._wrapper) if request.kernelbench else None
        written = filter(None, (self._wrapper, self._cuda, self._export))
        self._seen = {str(path.resolve()): fingerprint(path) for path in written} | job.seen
        is_edited = request.carries_edits and self._cuda in edited_files(self._wrapper)
        self._edits = Edits.of(self._wrapper) if is_edited else None
        self._replaced_edits(is_carried=self._edits is not None)
        nearest = next(folder for folder in self._wrapper.parents if folder.exists())
        with self._naming_failure():
            tempfile.TemporaryFile(dir=nearest).close()

    @contextmanager
    def _naming_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder, file = self._wrapper.parent, self._model.target.file
            message = f"The generated module cannot be written to {folder}: {error.strerror}."
            raise JobError.of(Status.BAD_INPUT, "cannot-write", message, file) from error

    def _replaced_edits(self, *, is_carried: bool) -> list[Path]:
        """The files with a person's text that publishing replaces, if it may.

        With `is_carried`, the `.cu` file's edits live on.
        """
        for file, was in self._seen.items():
            if fingerprint(Path(file)) != was:
                message = f"{Path(file).name} changed while the job ran, so nothing was written."
                raise JobError.of(Status.UNDECIDED, "changed-meanwhile", message, file)
        edited = [p for p in edited_files(self._wrapper) if not (is_carried and p == self._cuda)]
        if self._export and kernelbench.is_edited(self._export):
            edited.append(self._export)
        if edited and not self._request.force:
            raise JobError(Status.BAD_INPUT, _refusal(edited[0], "stitching again would replace"))
        return edited

    def _write(self, files: Mapping[Path, bytes], edited: Sequence[Path]) -> list[Finding]:
        with self._naming_failure():
            copies = {path: keep_copy(path) for path in edited}
            support.install(self._wrapper.parent)
            support.write_atomically(files)
        return [
            Finding("edits-kept", "info", f"Your edits are kept in {copy.name}.", str(path), 1)
            for path, copy in copies.items()
        ]

    def _carry(self, edits: Edits, draft: Draft, plain: Result, review: Review) -> Result:
        """The verdict on the draft as this leaves it: with the edits, if they pass there too."""
        merged, generated = edits.merged_with(draft), draft.cuda.read_bytes()
        fate = "cannot be carried over, since their steps have changed"
        result = replace(plain, diff=merged.rest)
        if merged.text.encode(errors="replace") != generated and (
            self._request.force or not merged.rest
        ):
            edits.write(merged, draft)
            if (verdict := review(draft)).correct:
                names = f": {', '.join(merged.kept)}" * bool(merged.kept)
                message = f"Your edits were carried over, and verified{names}."
                note = Finding("edits-carried", "info", message, str(self._cuda), 1)
                result = replace(verdict, diff=merged.rest).noting(note)
            else:
                draft.cuda.write_bytes(generated)
                cause = verdict.findings[0].message.partition("\n")[0].rstrip(".")
                fate = f"do not pass in the new program. {cause}"
                result = replace(plain, diff=edits.diff)
        if result.diff and not self._request.force:
            return Result(Status.BAD_INPUT, (_refusal(self._cuda, fate),), diff=result.diff)
        return result

    def publish(self, draft: Draft, verdict: Result, review: Review) -> Result:
        """The verdict, with the files that were written and its findings on their lines.

        Edits go into a draft that has passed without them, so that a failure is surely theirs.
        """
        generated = draft.cuda.read_bytes()
        if self._edits and verdict.correct:
            verdict = self._carry(self._edits, draft, verdict, review)
        self._report("Saving the files")
        scratch = Path(*draft.wrapper.parts[: -len(self._wrapper.parent.resolve().parts)])
        verdict = moved_back(verdict, draft.wrapper.parent, self._wrapper.parent)
        verdict = moved_back(verdict, scratch, Path("/"))
        if verdict.correct:
            result = self._passed(draft, verdict)
            keep_base(self._cuda, generated)
            return result
        # Some bad inputs show only once the original runs, and then the draft is of no interest.
        is_judged = verdict.status != Status.BAD_INPUT or verdict.trials
        return self._not_passed(draft, verdict) if is_judged else verdict

    def _passed(self, draft: Draft, verdict: Result) -> Result:
        paths = {"module": self._wrapper, "cuda": self._cuda}
        files = {self._wrapper: draft.wrapper.read_bytes(), self._cuda: draft.cuda.read_bytes()}
        if self._export:
            paths["kernelbench"] = self._export
            files[self._export] = kernelbench.export(draft.wrapper, self._model.name).encode()
        is_carried = self._edits is not None and not verdict.diff
        notes = self._write(files, self._replaced_edits(is_carried=is_carried))
        earlier = _failed(self._wrapper), _failed(self._cuda)
        for path in () if edited_files(*earlier) else earlier:
            path.unlink(missing_ok=True)
        written = {str(path.resolve()): fingerprint(data) for path, data in files.items()}
        named = {role: str(path) for role, path in paths.items()}
        return replace(verdict, files=named, written=written).noting(*notes)

    def _not_passed(self, draft: Draft, verdict: Result) -> Result:
        wrapper, cuda = _failed(self._wrapper), _failed(self._cuda)
        files = {wrapper: draft.wrapper.read_bytes(), cuda: draft.cuda.read_bytes()}
        moved = {str(self._wrapper): str(wrapper), str(self._cuda): str(cuda)}
        findings = (replace(f, file=moved.get(f.file or "", f.file)) for f in verdict.findings)
        verdict = replace(verdict, findings=tuple(findings))
        try:
            notes = self._write(files, edited_files(wrapper, cuda))
        except JobError as error:
            return verdict.noting(*error.findings)
        message = (
            f"It did not pass, so {self._wrapper.name} was not written. "
            f"The draft is in {cuda.name}."
        )
        kept = Finding("draft-kept", "info", message, self._model.target.file, self._model.line)
        drafts = {"draft_module": str(wrapper), "draft_cuda": str(cuda)}
        return replace(verdict, files=drafts).noting(*notes, kept)
