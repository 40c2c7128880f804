"""Runs something under the best profilers that work here. Free of torch."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from stitch_agents.jobs import Profiling
from stitch_agents.jobs.nvidia_tools import find_tool, missing_library
from stitch_agents.jobs.requests import RAW_CAPTURE
from stitch_agents.profiling.captures import NcuReport, last_words
from stitch_profiles import cupti, database, ncu
from stitch_profiles.marks import Site
from stitch_profiles.reading import Choice, Reading
from stitch_profiles.records import Place, Profile, ProfileError
from stitch_profiles.sources import Workspace, short_name

MAX_LAUNCHES = 16
"""For each chosen site, on average: Nsight Compute replays every one of them many times."""
READ_AHEAD = 4
"""How many launches' source pages are exported before it is known which are wanted."""

NO_PERMISSION = (
    "Nsight Compute may not read this GPU's counters (ERR_NVGPUCTRPERM), so kernels are timed but "
    "not examined. Run as root, give a container `--cap-add SYS_ADMIN`, or put `options nvidia "
    "NVreg_RestrictProfilingToAdminUsers=0` in /etc/modprobe.d/profiling.conf and reboot."
)
CONFINED = (
    "Neither it nor Nsight Compute runs under Landlock, so kernels are timed but not examined. "
    "Both run under bubblewrap, and `stitch doctor` says how to get that."
)
_KERNELS = "kernels.ncu-rep"
NO_NSYS = "nsys was not found, and `stitch doctor` says how to install it."


class Launcher(Protocol):
    def __call__(self, under: Sequence[str], request: dict[str, Any], /) -> str:
        """Run the model under this command. Returns what was printed, if that is kept."""


def largest_output(scratch: Path, tool: str) -> Path | None:
    """Of the files that a program's processes wrote."""
    return max(scratch.glob(f"{tool}-*.json"), key=lambda path: path.stat().st_size, default=None)


def sites_of(chosen: Sequence[tuple[str, Site]]) -> dict[str, dict[str, Site]]:
    """For the recorder under ncu: each run's sites, by the names of their ranges."""
    sites: dict[str, dict[str, Site]] = {}
    for number, (run, site) in enumerate(chosen):
        sites.setdefault(run, {})[f"{ncu.SITE}{number}"] = site.identity
    return sites


@dataclass
class Session:
    launch: Launcher
    folders: Sequence[Path]
    scratch: Path
    """Private, since a raw report holds the environment of what it recorded."""
    options: Profiling
    report: Callable[[str], None]
    notes: list[str]
    may_repeat: bool = True
    """Whether a failure of nsys may be answered by running the model again."""
    unprofiled: dict[str, float] | None = None
    """The nanoseconds of each run's call without a profiler."""
    may_connect: bool = True
    """Whether a profiler can reach the process that it starts. If not, ncu would wait for ever."""

    def _request(self, tool: str) -> dict[str, Any]:
        return {"tool": tool, "folders": [*map(str, self.folders)], "scratch": str(self.scratch)}

    def run(self, under: Sequence[object], tool: str, **more: Any) -> str:
        return self.launch(list(map(str, under)), self._request(tool) | more)

    def _nsys_command(self, nsys: Path) -> list[str]:
        flags = ["--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "--wait=primary"]
        flags += ["--cuda-graph-trace=node", "--export=sqlite", f"--output={self.scratch}/nsys"]
        return [str(nsys), "profile", *flags]

    def _ncu_command(self, tool: Path, kernels: Sequence[str]) -> list[str]:
        """With no kernels named, it examines all those of the chosen sites."""
        flags = ncu.flags(kernels, MAX_LAUNCHES * (len(kernels) or self.options.kernels))
        return [str(tool), *flags, "--force-overwrite", "--export", str(self.scratch / _KERNELS)]

    def foreseen(self) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """The launches that will come, for a generated module, whose steps have few kernels."""
        yield [], self._request("clock")
        if self.may_connect and self.options.tool != "cupti" and (nsys := find_tool("nsys")):
            yield self._nsys_command(nsys), self._request("nsys")
        else:
            yield [], self._request("cupti")
        if self.may_connect and self.options.kernels and (tool := find_tool("ncu")):
            yield self._ncu_command(tool, ()), self._request("ncu")

    def _read(self, export: Path) -> tuple[Path, Reading]:
        workspace = Workspace(self.folders)
        keep = self.options.keep_warm_up
        return export, Reading(export, workspace, "The recording", keep, self.unprofiled)

    def _with_nsys(self, nsys: Path) -> tuple[Path, Reading]:
        self.report("Recording with Nsight Systems")
        output = self.run(self._nsys_command(nsys), "nsys")
        if not (export := self.scratch / "nsys.sqlite").is_file():
            raise ProfileError(f"nsys wrote no report: {last_words(output)}.")
        return self._read(export)

    def _with_cupti(self) -> tuple[Path, Reading]:
        self.report("Recording with CUPTI")
        output = self.run([], "cupti")
        if not (trace := largest_output(self.scratch, "cupti")):
            reason = f": {last_words(output)}" if output else ", since PyTorch never used the GPU"
            raise ProfileError(f"Nothing was recorded{reason}.")
        cupti.convert(trace, self.scratch / "cupti.sqlite")
        return self._read(self.scratch / "cupti.sqlite")

    def _record(self) -> tuple[Path, Reading]:
        if self.options.tool == "cupti":
            return self._with_cupti()
        nsys = find_tool("nsys")
        problem = missing_library(nsys) if nsys else NO_NSYS
        problem = problem if self.may_connect else CONFINED
        if nsys and not problem:
            try:
                return self._with_nsys(nsys)
            except ProfileError as error:
                if not self.may_repeat:
                    raise
                problem = str(error)
        if self.options.tool == "nsys" or (self.options.save or "").endswith(RAW_CAPTURE):
            raise ProfileError(problem)
        self.notes.append(f"CUPTI was used in place of Nsight Systems. {problem}")
        return self._with_cupti()

    def _locator(self, reading: Reading, choice: Choice) -> ncu.Locate:
        """Its files are named as marks name them."""
        locate = ncu.locator(reading.workspace, reading.definitions(choice.run), choice.kernel)

        def relative(file: str, line: int, code: str) -> Place | None:
            place = locate(file, line, code)
            return place and replace(place, file=reading.workspace.relative(place.file))

        return relative

    def _examine(self, reading: Reading) -> None:
        chosen = reading.dominant(self.options.kernels, self.options.steps)
        if not (chosen and self.may_connect):
            return
        if not (tool := find_tool("ncu")):
            raise ProfileError(
                "ncu was not found, so kernels are timed but not examined. `stitch doctor` says "
                "how to install it."
            )
        self.report("Examining kernels with Nsight Compute")
        sites = sites_of([(choice.run, choice.site) for choice in chosen])
        report = NcuReport(tool, self.scratch / _KERNELS)
        command = self._ncu_command(tool, [choice.kernel for choice in chosen])
        output = self.run(command, "ncu", sites=sites)
        if "ERR_NVGPUCTRPERM" in output:
            raise ProfileError(NO_PERMISSION)
        launches = []
        if report.path.is_file():
            report.read_ahead(min(output.count("==PROF== Profiling"), READ_AHEAD))
            launches = report.launches()
        if not any(launch.has_counters for launch in launches):
            raise ProfileError(f"Nsight Compute examined no kernel: {last_words(output)}.")
        for number, choice in enumerate(chosen):
            if launch := ncu.counterpart(launches, f"{ncu.SITE}{number}", choice.kernel):
                source = report.source_page(launch)
                counters = ncu.counters_of(launch, source, self._locator(reading, choice))
                reading.add_counters(choice, counters)
            else:
                self.notes.append(f"Nsight Compute did not see {short_name(choice.kernel)}.")

    def _save(self, export: Path, reading: Reading, destination: Path) -> None:
        if destination.suffix != RAW_CAPTURE:
            reading.add_fingerprints()
            database.save(export, destination, reading.added)
            return
        try:
            shutil.move(export.with_suffix(RAW_CAPTURE), destination)
        except OSError as error:
            raise ProfileError(f"{destination} cannot be written: {error.strerror}.") from error
        self.notes.append(
            f"{destination.name} is nsys's own report, and holds the profiled process's "
            "environment. To share a capture, save it as .sqlite."
        )

    def profile(self) -> Profile:
        export, reading = self._record()
        try:
            self._examine(reading)
        except ProfileError as error:
            self.notes.append(str(error))
        try:
            if self.options.save:
                self._save(export, reading, Path(self.options.save))
        except ProfileError as error:
            self.notes.append(f"The capture was not saved. {error}")
        return reading.profile(self.notes)
