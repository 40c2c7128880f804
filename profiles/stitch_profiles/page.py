"""A profile as one self-contained HTML page. It has no script, and all names in it are text."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from stitch_profiles import charts, formatting
from stitch_profiles.advice import FAULTS
from stitch_profiles.lines import by_line, ranked
from stitch_profiles.records import Hotspot, Place, Profile
from stitch_profiles.sources import text_of

MAX_ROWS = 25
WHOLE_FILE, CONTEXT = 250, 4
"""Of a longer file, only so many lines around each annotated one are shown."""
COLOURS = 8
NOTED = 0.02
"""The share from which a line's advice stands beneath it."""


@dataclass
class Line:
    number: int
    text: str
    follows_gap: bool = False
    costs: dict[str, Hotspot] = field(default_factory=dict)
    """Its kernels in each run."""
    notes: list[tuple[bool, str]] = field(default_factory=list)
    """Whether each is a fault, and its words."""
    heat: float = 0


class _Listing:
    """The annotated source files."""

    def __init__(self, profile: Profile) -> None:
        self._files: dict[str, list[Line]] = {}
        self._marked: set[Place] = set()
        for run in profile.runs:
            heading = f"{run.name}: " * (len(profile.runs) > 1)
            on_cuda = by_line((h for h in run.hotspots if h.kind == "kernel"), lambda h: h.cuda)
            placed = [(hotspot.place, hotspot) for hotspot in by_line(run.hotspots)]
            for place, hotspot in [*placed, *((hotspot.cuda, hotspot) for hotspot in on_cuda)]:
                if (line := self._line(place)) and hotspot.kind in ("kernel", "estimate"):
                    line.costs[run.name] = hotspot
                    line.heat = max(line.heat, hotspot.share)
            gaps = [hotspot for _, hotspot in placed if hotspot.kind == "gap"]
            for hotspot in [*(row.total for row in ranked(run) if row.total.kind != "gap"), *gaps]:
                is_fault = hotspot.cause in FAULTS
                if (is_fault or hotspot.share >= NOTED) and (line := self._line(hotspot.place)):
                    line.notes.append((is_fault, heading + formatting.sentence(hotspot)))
            for hotspot in run.hotspots:
                self._line(hotspot.cuda)
                self._add_hot_lines(hotspot)

    def _add_hot_lines(self, hotspot: Hotspot) -> None:
        for hot in hotspot.counters.lines if hotspot.counters else ():
            if line := self._line(hot.place):
                is_fault = hotspot.cause in FAULTS and hot.place == hotspot.culprit
                line.notes.append((is_fault, formatting.hot_line(hot)))
                line.heat = max(line.heat, hot.share * hotspot.share)

    def _line(self, place: Place | None) -> Line | None:
        if place is None:
            return None
        if place.file not in self._files:
            is_source = place.file.endswith((".py", ".cu", ".cuh", ".h", ".hpp", ".cpp"))
            text = text_of(Path(place.file)).rstrip("\n") if is_source else ""
            rows = enumerate(text.split("\n") if text else [], 1)
            self._files[place.file] = [Line(number, row) for number, row in rows]
        lines = self._files[place.file]
        if not 0 < place.line <= len(lines):
            return None
        self._marked.add(place)
        return lines[place.line - 1]

    def anchor(self, place: Place | None) -> str:
        if place is None or place not in self._marked:
            return ""
        return f"f{list(self._files).index(place.file)}-{place.line}"

    def files(self) -> list[tuple[int, str, list[Line]]]:
        listed = []
        for index, (file, lines) in enumerate(self._files.items()):
            marked = {place.line for place in self._marked if place.file == file}
            near = {n for line in marked for n in range(line - CONTEXT, line + CONTEXT + 1)}
            shown = [line for line in lines if len(lines) <= WHOLE_FILE or line.number in near]
            for before, line in zip([0, *(line.number for line in shown)], shown, strict=False):
                line.follows_gap = line.number > before + 1
            listed += [(index, Path(file).name, shown)] if shown else []
        return listed


def _colours(profile: Profile) -> dict[Place, int]:
    """The costliest lines, each of which has one colour in every timeline."""
    kernels = (h for run in profile.runs for h in run.hotspots if h.kind == "kernel")
    places = [hotspot.place for hotspot in by_line(kernels) if hotspot.place][:COLOURS]
    return {place: number for number, place in enumerate(places)}


def render(profile: Profile, nonce: str | None = None) -> str:
    """`nonce` is for a host, such as an editor's panel, whose own policy must admit the styles."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    listing = _Listing(profile)
    longest = max((run.ms for run in profile.runs if run.timeline), default=0)
    files = listing.files()
    return environment.get_template("page.html.jinja").render(
        profile=profile,
        nonce=nonce or secrets.token_hex(8),
        title=files[0][1] if files else "Capture",
        formatting=formatting,
        charts=charts,
        faults=FAULTS,
        rows={run.name: ranked(run)[:MAX_ROWS] for run in profile.runs},
        longest=longest,
        ticks=charts.time_ticks(longest) if longest else [],
        colours=_colours(profile),
        plot=charts.roofline(profile.card, profile.runs) if profile.card else None,
        files=files,
        anchor=listing.anchor,
        at=lambda place: f"{Path(place.file).name}:{place.line}",
    )
