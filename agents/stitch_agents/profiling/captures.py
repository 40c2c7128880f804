"""Reads a capture that was made elsewhere, by any of the profilers. Free of torch."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stitch_agents.jobs import Profiling
from stitch_agents.jobs.nvidia_tools import find_tool
from stitch_agents.jobs.requests import RAW_CAPTURE
from stitch_profiles import cupti, database, ncu_profile
from stitch_profiles.ncu_csv import Launch, read_launches
from stitch_profiles.reading import Reading
from stitch_profiles.records import Profile, ProfileError
from stitch_profiles.sources import Workspace

EXPORT_SECONDS = 1800
_NSYS_REPORTS, _NCU_REPORTS = (RAW_CAPTURE, ".qdrep"), (".ncu-rep", ".ncu-repz")
_KINDS = "an .nsys-rep or its .sqlite export, an .ncu-rep or its CSV, or a trace of torch.profiler"


def last_words(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or ["it gave no reason"])[-1][:300].rstrip(".")


def _export(tool: Path, report: Path, *flags: object) -> str:
    try:
        done = subprocess.run(
            [tool, *map(str, flags), report],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},  # ncu writes numbers as the locale does
            timeout=EXPORT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProfileError(f"{tool} failed: {error}.") from error
    if done.returncode:
        raise ProfileError(
            f"{tool.name} cannot read {report.name}: {last_words(done.stdout + done.stderr)}. It "
            f"may be cut short, or from a newer {tool.name}."
        )
    return done.stdout


_RAW_PAGE = ("raw", "--print-units=base")


def _source_page(index: int) -> tuple[str, ...]:
    return "source", "--print-source=cuda,sass", f"--launch-skip={index}", "--launch-count=1"


@dataclass(frozen=True)
class NcuReport:
    tool: Path
    path: Path
    _pages: dict[tuple[str, ...], str] = field(default_factory=dict)

    def _page(self, flags: tuple[str, ...]) -> str:
        if flags not in self._pages:
            exported = _export(self.tool, self.path, "--csv", "--page", *flags, "--import")
            self._pages[flags] = exported
        return self._pages[flags]

    def read_ahead(self, launches: int) -> None:
        """The pages of the first launches, side by side, since ncu takes a second to start."""

        def read(flags: tuple[str, ...]) -> None:
            with suppress(ProfileError):  # it is tried again if it is wanted
                self._page(flags)

        pages = [_RAW_PAGE, *map(_source_page, range(launches))]
        with ThreadPoolExecutor(len(pages)) as threads:
            list(threads.map(read, pages))

    def launches(self) -> list[Launch]:
        return read_launches(self._page(_RAW_PAGE))

    def source_page(self, launch: Launch) -> str:
        """Empty if the report has none."""
        try:
            return self._page(_source_page(launch.index))
        except ProfileError:
            return ""


def _reader(name: str, report: Path, export: str) -> Path:
    if tool := find_tool(name):
        return tool
    raise ProfileError(
        f"Only {name} can read {report.name}, and it is not installed. Where the capture was made, "
        f"run `{export}`, and pass what that writes."
    )


def _as_sqlite(capture: Path, start: bytes, scratch: Path) -> Path | None:
    """The capture itself, or its conversion in `scratch`. None if it has no timeline."""
    converted = scratch / "converted.sqlite"
    if start.startswith(b"SQLite"):
        return capture
    if capture.suffix in _NSYS_REPORTS:
        nsys = _reader("nsys", capture, f"nsys export --type sqlite {capture.name}")
        _export(nsys, capture, "export", "--type=sqlite", f"--output={converted}")
        return converted
    is_json = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"\x1f\x8b"))
    if is_json and capture.suffix != ".csv":  # a program's output comes before ncu's
        cupti.convert(capture, converted)
        return converted
    return None


def _from_ncu(capture: Path, workspace: Workspace, options: Profiling) -> Profile:
    if capture.suffix in _NCU_REPORTS:
        export = f"ncu --import {capture.name} --csv --page raw > kernels.csv"
        report = NcuReport(_reader("ncu", capture, export), capture)
        return ncu_profile.profile_of(
            report.launches(), workspace, capture.name, report.source_page, options.kernels
        )
    if launches := read_launches(capture.read_text("utf-8-sig", "replace")):
        return ncu_profile.profile_of(launches, workspace, capture.name)
    more = " Of ncu's pages, export `raw` or `details`." * (capture.suffix == ".csv")
    raise ProfileError(f"{capture.name} is not {_KINDS}.{more}")


def read_capture(folders: Sequence[Path], options: Profiling) -> Profile:
    """The profile in `options.capture`, on the files under these folders."""
    assert options.capture
    capture, workspace = Path(options.capture), Workspace(folders)
    try:
        with capture.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ProfileError(f"{capture} cannot be read: {error.strerror}.") from error
    if not start:
        raise ProfileError(f"{capture.name} is empty, and not {_KINDS}.")
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch:
        if export := _as_sqlite(capture, start, Path(scratch)):
            profile = Reading(export, workspace, capture.name, options.keep_warm_up).profile()
            if options.save:
                database.save(export, Path(options.save))
            return profile
    profile = _from_ncu(capture, workspace, options)
    if options.save:
        raise ProfileError(f"--save keeps a timeline, and {capture.name} has none.")
    return profile
