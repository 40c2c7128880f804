"""A profile on its lines: inlay hints, and hover."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lsprotocol import types

from stitch_profiles import formatting
from stitch_profiles.lines import sum_work
from stitch_profiles.records import Hotspot, Kernel, Run
from stitch_runtime.source.steps import outline
from stitch_server.lsp.session import Session

MAX_LISTED = 8
NOTABLE_WAIT = 0.05
"""The share of a call from which a hint mentions that the GPU is idle."""
_WAITS = {"sync": "idle after a wait for the GPU", "gap": "idle before its launch"}


def _by_line(session: Session, run: Run, path: Path) -> dict[int, list[Hotspot]]:
    """In a `.cu` file, a cost is on its step's line and on its kernel's."""
    program = outline(session.documents.text(path)).steps if path.suffix == ".cu" else ()
    own = {step.id: step.site.line - 1 for step in program}
    is_its_program = any(
        hotspot.cuda and hotspot.cuda.file == str(path) for hotspot in run.hotspots
    )
    lines = defaultdict(list)
    for hotspot in run.hotspots:
        places = (place for place in (hotspot.place, hotspot.cuda) if place)
        found = {place.line - 1 for place in places if place.file == str(path)}
        if is_its_program and hotspot.step in own:
            found.add(own[hotspot.step])
        for line in found:
            lines[line].append(hotspot)
    return lines


def _cost(hotspots: Sequence[Hotspot]) -> str:
    share = sum(hotspot.share for hotspot in hotspots)
    if hotspots[0].kind != "estimate":
        busy = [hotspot for hotspot in hotspots if hotspot.kind not in _WAITS]
        ms, own = sum(hotspot.ms for hotspot in busy), sum(hotspot.share for hotspot in busy)
        idle = f"{formatting.time(sum(hotspot.ms for hotspot in hotspots) - ms)} idle"
        if not busy:
            return idle
        return f"{formatting.time(ms)} · {own:.0%}" + f", {idle}" * (share - own >= NOTABLE_WAIT)
    works = [hotspot.work for hotspot in hotspots if hotspot.work]
    total = sum_work(works) if works else None
    counts = (
        f"{formatting.operations(total.flops)} · {formatting.size(total.bytes)} · " if total else ""
    )
    return f"est. {counts}{share:.0%}"


def hints(session: Session, path: Path, lines: range) -> list[types.InlayHint]:
    """A line has the generated module's time, or else the original's, on its slowest GPU."""
    labels: dict[int, str] = {}
    for profile in session.board.profiles_of(path):
        slowest: dict[tuple[str, int], float] = defaultdict(float)
        for run in [r for r in profile.runs if r.label == "stitched"] or profile.runs:
            for line, own in _by_line(session, run, path).items():
                if (ms := sum(hotspot.ms for hotspot in own)) >= slowest[run.label, line]:
                    slowest[run.label, line] = ms
                    labels[line] = _cost(own) + f" on GPU {run.device}" * (run.device is not None)
    return [
        types.InlayHint(
            position=session.documents.span(path, line).end, label=label, padding_left=True
        )
        for line, label in sorted(labels.items())
        if line in lines
    ]


def _code(text: str) -> str:
    """Names from user code stay text."""
    plain = " ".join(text.replace("`", "'").split())
    return f"`{plain[:59]}…`" if len(plain) > 60 else f"`{plain}`"


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - MAX_LISTED} more"] * (len(items) > MAX_LISTED)
    return "\n".join(f"- {item}" for item in (*items[:MAX_LISTED], *more))


def _kernel(name: str, same: Sequence[Kernel]) -> tuple[float, str]:
    count = sum(kernel.count for kernel in same)
    seen = [f": {formatting.counters(kernel.counters)}" for kernel in same if kernel.counters]
    text = _code(name) + f", {count:g} launches" * (count != 1) + "".join(seen[:1])
    return sum(kernel.ms for kernel in same), text


def _describe(run: Run, hotspots: Sequence[Hotspot]) -> str:
    named = defaultdict(list)
    for kernel in (kernel for hotspot in hotspots for kernel in hotspot.kernels):
        named[formatting.kernel_name(kernel.name)].append(kernel)
    costs = [_kernel(name, same) for name, same in named.items()] + [
        (sum(waits), text)
        for kind, text in _WAITS.items()
        if (waits := [hotspot.ms for hotspot in hotspots if hotspot.kind == kind])
    ]
    shapes = [*dict.fromkeys(op for h in hotspots if h.work for op in h.work.operators)]
    parts = (
        f"**{run.name}: {_cost(hotspots)}**",
        _listed([f"{formatting.time(ms)} {what}" for ms, what in sorted(costs, reverse=True)]),
        shapes and "Shapes:\n" + _listed([*map(_code, shapes)]),
    )
    return "\n\n".join(part for part in parts if part)


def hover(session: Session, path: Path, line: int) -> types.Hover | None:
    sections = []
    for profile in session.board.profiles_of(path):
        found = ((run, _by_line(session, run, path).get(line)) for run in reversed(profile.runs))
        if parts := [_describe(run, hotspots) for run, hotspots in found if hotspots]:
            sections += [*parts, f"*{formatting.source(profile)}*"]
    text = types.MarkupContent(types.MarkupKind.Markdown, "\n\n".join(sections))
    if not session.client.shows_markdown:
        plain = re.sub(r"(?m)^\*+|\*+$|`", "", text.value)
        text = types.MarkupContent(types.MarkupKind.PlainText, plain)
    return (
        types.Hover(contents=text, range=session.documents.span(path, line)) if sections else None
    )
