"""The latest results, each with the text that it is about."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from stitch_agents.jobs import EditedSteps, Finding, Result
from stitch_agents.jobs.files import fingerprint
from stitch_agents.profiling.findings import findings_of
from stitch_profiles.records import Profile
from stitch_server import wording
from stitch_server.lsp import failures
from stitch_server.lsp.documents import Documents
from stitch_server.lsp.units import Key, Unit

Snapshot = dict[Path, str | None]


def snapshot(paths: Iterable[Path]) -> Snapshot:
    return {path: fingerprint(path) for path in paths}


def is_current(taken: Snapshot) -> bool:
    return all(fingerprint(path) == was for path, was in taken.items())


@dataclass
class Report:
    unit: Unit
    result: Result
    files: Snapshot
    is_build_only: bool = False
    edited: EditedSteps | None = None
    is_outdated: bool = False
    """Whether one of its files now has other text on disk. That can be undone."""

    @property
    def draft(self) -> Path | None:
        """The `.cu` file that it is about, if that did not pass and so replaced nothing."""
        name = (self.result.files or {}).get("draft_cuda")
        return Path(name).resolve() if name else None

    @cached_property
    def profile(self) -> Profile | None:
        return self.result.profile

    @cached_property
    def hotspots(self) -> list[Finding]:
        """A generated module's costs are on the original's lines too, and replace its own."""
        if self.profile is None:
            return []
        stitched = self.profile.run("stitched")
        return findings_of(replace(self.profile, runs=(stitched,)) if stitched else self.profile)

    @cached_property
    def named_files(self) -> set[Path]:
        """Those whose lines it speaks of. A run can show some that no import leads to."""
        hotspots = [h for run in self.profile.runs for h in run.hotspots] if self.profile else []
        names = {place.file for h in hotspots for place in (h.place, h.cuda) if place}
        names |= {finding.file or self.unit.target.file for finding in self.result.findings}
        # Its lines may have moved in a file that has changed since the capture.
        changed = self.profile.changed_files if self.profile else ()
        return {Path(name).resolve() for name in names} - {Path(name).resolve() for name in changed}


class Board:
    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self.verdicts: dict[Key, Report] = {}
        self.profiles: dict[Key, Report] = {}

    @property
    def reports(self) -> list[Report]:
        return [*self.verdicts.values(), *self.profiles.values()]

    def post(self, report: Report, *, is_profile: bool = False) -> None:
        report.files = snapshot(report.named_files - report.files.keys()) | report.files
        report.is_outdated = not is_current(report.files)
        (self.profiles if is_profile else self.verdicts)[report.unit.key] = report
        is_inconclusive = report.result.correct is None or report.draft
        if report.unit.candidate and not (is_profile or is_inconclusive):
            failures.keep(report.unit.key, report.result, report.files)

    def recall(self, units: Iterable[Unit]) -> None:
        """What an earlier session found wrong with these."""
        for unit in units:
            if unit.key not in self.verdicts and (failure := failures.recall(unit.key)):
                files = {Path(name): was for name, was in failure.files.items()}
                if is_current(files):
                    self.verdicts[unit.key] = Report(unit, failure.result, files)

    def is_out_of_date(self, unit: Unit) -> bool:
        report = self.verdicts.get(unit.key)
        return bool(report and not report.is_outdated and wording.is_out_of_date(report.result))

    def forget(self, key: Key) -> None:
        self.verdicts.pop(key, None)
        self.profiles.pop(key, None)

    def note_change(self, path: Path) -> None:
        for report in self.reports:
            if path in report.files:
                report.is_outdated = not is_current(report.files)

    def applies(self, report: Report, path: Path) -> bool:
        """Whether it is about the very text that the editor shows for this file."""
        is_about = not report.is_outdated and path in report.named_files
        is_same = is_about and report.files[path] == fingerprint(path)
        return is_same and self._documents.shows_saved(path)

    def profiles_of(self, path: Path) -> list[Profile]:
        reports = (r for r in self.profiles.values() if self.applies(r, path))
        return [report.profile for report in reports if report.profile]
