"""Moves a draft into the user's folder: as their module if it passed, else only to be read."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from stitch_agents.coder import kernelbench
from stitch_agents.coder.compiler import Draft, wrapper_path
from stitch_agents.jobs import Finding, Job, JobError, Result, Run, Status
from stitch_agents.jobs.files import edited_files, fingerprint, keep_copy
from stitch_agents.jobs.runners.relocation import moved_back
from stitch_agents.models.under_test import ModelUnderTest
from stitch_runtime import support

FAILED = ".failed"
"""Ends the names of a draft's files, so that nothing imports or builds them."""


def _failed(path: Path) -> Path:
    return path.with_name(path.name + FAILED)


class Publisher:
    """Raises at once if the module could not be written without losing something."""

    def __init__(self, job: Job, request: Run, model: ModelUnderTest) -> None:
        self._request, self._model = request, model
        self._wrapper = wrapper_path(job, model)
        self._cuda = self._wrapper.with_suffix(".cu")
        self._export = kernelbench.path_of(self._wrapper) if request.kernelbench else None
        written = filter(None, (self._wrapper, self._cuda, self._export))
        self._seen = {str(path.resolve()): fingerprint(path) for path in written} | job.seen
        self._replaced_edits()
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

    def _replaced_edits(self) -> list[Path]:
        """The files with a person's text that publishing replaces, if it may."""
        for file, was in self._seen.items():
            if fingerprint(Path(file)) != was:
                message = f"{Path(file).name} changed while the job ran, so nothing was written."
                raise JobError.of(Status.UNDECIDED, "changed-meanwhile", message, file)
        edited = edited_files(self._wrapper)
        if self._export and kernelbench.is_edited(self._export):
            edited.append(self._export)
        if edited and not self._request.force:
            message = (
                f"{edited[0].name} has hand edits, which stitching again would replace. "
                "Pass --force to go ahead and keep a copy, or --out to write elsewhere."
            )
            raise JobError.of(Status.BAD_INPUT, "hand-edited", message, edited[0])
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

    def publish(self, draft: Draft, verdict: Result) -> Result:
        """The verdict, with the files that were written and its findings on their lines."""
        scratch = Path(*draft.wrapper.parts[: -len(self._wrapper.parent.resolve().parts)])
        verdict = moved_back(verdict, draft.wrapper.parent, self._wrapper.parent)
        verdict = moved_back(verdict, scratch, Path("/"))
        if verdict.correct:
            return self._passed(draft, verdict)
        # Some bad inputs show only once the original runs, and then the draft is of no interest.
        is_judged = verdict.status != Status.BAD_INPUT or verdict.trials
        return self._not_passed(draft, verdict) if is_judged else verdict

    def _passed(self, draft: Draft, verdict: Result) -> Result:
        paths = {"module": self._wrapper, "cuda": self._cuda}
        files = {self._wrapper: draft.wrapper.read_bytes(), self._cuda: draft.cuda.read_bytes()}
        if self._export:
            paths["kernelbench"] = self._export
            files[self._export] = kernelbench.export(draft.wrapper, self._model.name).encode()
        notes = self._write(files, self._replaced_edits())
        earlier = _failed(self._wrapper), _failed(self._cuda)
        for path in () if edited_files(*earlier) else earlier:
            path.unlink(missing_ok=True)
        return replace(verdict, files={role: str(p) for role, p in paths.items()}).noting(*notes)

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
