"""From a capture to a `Profile`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from pydantic import TypeAdapter

from stitch_profiles import database, formatting, gpus, marks, trace
from stitch_profiles.advice import advise
from stitch_profiles.attribution import Key, Totals, attribute
from stitch_profiles.marks import Site
from stitch_profiles.records import (
    Counters,
    Hotspot,
    Kernel,
    Label,
    Place,
    Profile,
    ProfileError,
    Run,
    Span,
    Work,
)
from stitch_profiles.sources import Definitions, Workspace, fingerprint

_COUNTERS, _WORK = TypeAdapter(Counters), TypeAdapter(Work)


class Choice(NamedTuple):
    """A kernel that is worth Nsight Compute's time."""

    run: str
    site: Site
    kernel: str


def _group(key: Key) -> Key:
    """Kernels add up by site. Those without a line stay apart, by name."""
    return key._replace(name="") if key.site.file or key.site.step else key


class Reading:
    def __init__(
        self,
        capture: Path,
        workspace: Workspace,
        name: str | None = None,
        keep_warm_up: bool = False,
        unprofiled: Mapping[str, float] | None = None,
    ) -> None:
        """`capture` is an SQLite export, and `name` is what the user calls it.

        `unprofiled` holds the nanoseconds of each run's call without a profiler.
        """
        self.added: list[str] = []
        """The marks that were added since the capture was made."""
        self.workspace, name = workspace, name or capture.name
        with database.reading(capture, name) as tables:
            self._trace = trace.read(tables)
            for run, time in (unprofiled or {}).items():
                self._add("unprofiled", run=run, nanoseconds=time)
            self._totals = attribute(self._trace, keep_warm_up)
        if not (self._trace.devices and self._totals):
            raise ProfileError(f"{name} holds no CUDA kernels.")
        self._gpus = {
            n: gpus.gpu_of(device) if device else None for n, device in self._trace.devices.items()
        }
        self.gpu = next(iter(self._gpus.values()))
        self._definitions: dict[str, Definitions] = {}

    def _add(self, about: str, **facts: Any) -> None:
        self.added.append(marks.note(about, **facts))
        self._trace.notes.append({"about": about, **facts})

    def _notes(self, about: str, run: str) -> list[dict[str, Any]]:
        return [note for note in self._trace.about(about) if note.get("run") == run]

    def definitions(self, run: str) -> Definitions:
        if run not in self._definitions:
            programs = [note["cuda"] for note in self._notes("run", run) if note["cuda"]]
            sites = (key.site for t in self._totals if t.label == run for key in t.times)
            names = [*programs, *dict.fromkeys(site.file for site in sites if site.file)]
            files = list(map(self.workspace.find, names))
            self._definitions[run] = Definitions([*files, *self.workspace.cuda_files(files)])
        return self._definitions[run]

    def dominant(self, count: int, steps: Collection[str] = ()) -> list[Choice]:
        """For each run, the longest kernel of the sites with the longest ones, `steps` first."""
        chosen = []
        for totals in self._totals:
            sites: dict[Site, str] = {}
            keys = (key for key, _ in totals.times.most_common())
            for key in sorted(keys, key=lambda key: key.site.step not in steps):
                if key.kind == "kernel" and key.site != Site() and len(sites) < count:
                    sites.setdefault(key.site, key.name)
            chosen += [Choice(totals.label, *site) for site in sites.items()]
        return list(dict.fromkeys(chosen))

    def add_counters(self, choice: Choice, counters: Counters) -> None:
        """The files of its lines are named as marks name them."""
        self._add("counters", **choice._asdict(), counters=asdict(counters))

    def add_fingerprints(self) -> None:
        """Of the files that the profile points into, so that a later edit is noticed."""
        hotspots = [hotspot for run in self.profile().runs for hotspot in run.hotspots]
        files = {place.file for each in hotspots for place in (each.place, each.cuda) if place}
        relative = self.workspace.relative
        self._add("sources", hashes={relative(f): fingerprint(Path(f)) for f in sorted(files)})

    def _counters(self, run: str) -> dict[tuple[Site, str], Counters]:
        found = {}
        for note in self._notes("counters", run):
            counters = _COUNTERS.validate_python(note["counters"])
            lines = tuple(
                replace(hot, place=Place(str(self.workspace.find(hot.place.file)), hot.place.line))
                for hot in counters.lines
            )
            found[Site(*note["site"]), note["kernel"]] = replace(counters, lines=lines)
        return found

    def _run(self, totals: Totals) -> Run:
        label = cast(Label, totals.label if totals.label in get_args(Label) else "candidate")
        definitions, counters = self.definitions(totals.label), self._counters(totals.label)
        work = {
            Site(*n["site"]): _WORK.validate_python(n["work"])
            for n in self._notes("work", totals.label)
        }
        groups: dict[Key, list[Key]] = defaultdict(list)
        for key, _ in totals.times.most_common():
            groups[_group(key)].append(key)
        scale, charged = 1e6 * totals.calls, totals.charged
        gpu = self.gpu if totals.device is None else self._gpus[totals.device]

        def hotspot(group: Key, keys: Sequence[Key]) -> Hotspot:
            site, is_kernel = group.site, group.kind == "kernel"
            kernels = tuple(
                Kernel(
                    key.name,
                    totals.times[key] / scale,
                    totals.counts[key] / totals.calls,
                    definitions.kernel(key.name) if is_kernel else None,
                    counters.get((site, key.name)),
                )
                for key in keys
                if key.name
            )
            time = sum(totals.times[key] for key in keys)
            return Hotspot(
                group.kind,
                max(time, is_kernel) / scale,
                time / (charged or 1),
                sum(totals.counts[key] for key in keys) / totals.calls,
                self.workspace.place(site.file, site.line),
                site.module,
                site.step or None,
                (kernels[0].definition if kernels else None) or definitions.step(site.step),
                kernels,
                work.get(site) if is_kernel else None,
            )

        made = {group: advise(hotspot(group, keys), gpu, label) for group, keys in groups.items()}
        order = sorted(made, key=lambda group: -made[group].ms)
        ranks = {group: rank for rank, group in enumerate(order)}
        kernels = [each for each in made.values() if each.kind == "kernel"]
        kernel_ms = sum(each.ms for each in kernels)
        return Run(
            label,
            totals.calls,
            totals.time / scale,
            kernel_ms,
            totals.idle / scale,
            sum(each.ms for each in kernels if each.place or each.cuda) / (kernel_ms or 1),
            tuple(made[group] for group in order),
            tuple(
                Span(start / 1e6, time / 1e6, formatting.kernel_name(key.name), ranks[_group(key)])
                for start, time, key in totals.spans
            ),
            totals.recorded / scale or None,
            totals.warm_up / 1e6,
            totals.device,
        )

    def _changed_files(self) -> list[str]:
        hashes = {k: v for note in self._trace.about("sources") for k, v in note["hashes"].items()}
        return [
            file for file, was in hashes.items() if fingerprint(self.workspace.find(file)) != was
        ]

    def _caveats(self) -> list[str]:
        seen, notes = self._trace, []
        if not seen.about("capture"):
            notes.append(
                "This capture has no marks of Stitch's, so it includes warm-up, and kernels are "
                "placed only by their names and the program's own NVTX ranges. For Python lines, "
                "record it with `stitch profile --save FILE.sqlite`."
            )
        elif not seen.windows:
            notes.append("Marking a program's lines slows its host, which lengthens idle gaps.")
        elif not seen.about("unprofiled"):
            notes.append("The profiler slows the host, which lengthens idle gaps.")
        if not seen.has_launches:
            notes.append("The capture lacks the CUDA API calls, which tie kernels to lines.")
        if any(totals.charged > 1.05 * totals.time for totals in self._totals):
            notes.append(
                "Kernels ran side by side, so their times add up to more than the run's. Shares "
                "are of that sum."
            )
        if warm_up := sum(totals.warm_up for totals in self._totals):
            notes.append(
                f"Warm-up is left out: {formatting.time(warm_up / 1e6)} of kernels ran before "
                "the second iteration of the main loop. `--keep-warm-up` includes them."
            )
        for file in self._changed_files():
            if not self.workspace.find(file).is_file():
                notes.append(f"{file} is in the capture, but not here.")
            else:
                notes.append(f"{file} has changed since the capture, so its lines may have moved.")
        return notes

    def profile(self, notes: Sequence[str] = ()) -> Profile:
        try:
            runs, caveats = tuple(map(self._run, self._totals)), self._caveats()
        except (KeyError, TypeError) as error:
            raise ProfileError(f"The capture's marks are damaged ({error!r}).") from error
        tool: Any = "cupti" if self._trace.about("tool") else "nsys"
        changed = tuple(str(self.workspace.find(file)) for file in self._changed_files())
        return Profile(tool, self.gpu, runs, (*notes, *caveats), changed_files=changed)
