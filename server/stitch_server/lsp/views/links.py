"""Which CUDA lines do a PyTorch line's work, and the reverse."""

from dataclasses import dataclass
from pathlib import Path

from stitch_runtime.source.steps import Step, outline
from stitch_server.lsp.session import Session
from stitch_server.lsp.units import Unit


@dataclass(frozen=True)
class Link:
    path: Path
    line: int
    """Counted from 0."""
    step: str | None


def _origins(session: Session, unit: Unit, step: Step, texts: dict[Path, list[str]]) -> list[Link]:
    """Where sources share a file name, the one that still has the step's line is meant."""
    found = []
    for origin in step.site.citations:
        named = [path for path in unit.stitched_sources if path.name == origin.file_name]
        for path in named:
            if path not in texts:
                texts[path] = session.documents.text(path).split("\n")
            line = origin.find(texts[path]) - 1
            if len(named) == 1 or origin.code in "".join(texts[path][line : line + 1]):
                found.append(Link(path, line, step.id))
    return found


def _by_steps(session: Session, unit: Unit, path: Path, line: int) -> list[Link]:
    cuda, texts = unit.cuda, dict[Path, list[str]]()
    steps = outline(session.documents.text(cuda)).steps if cuda else ()
    program = [*{step.site: step for step in reversed(steps)}.values()][::-1]  # of the first layer
    if path == cuda:
        here = (step for step in program if line + 1 in (*step.site.lines, *step.site.kernels))
        return [link for step in here for link in _origins(session, unit, step, texts)]
    code = "".join(session.documents.text(path).split("\n")[line : line + 1]).strip()
    return [
        Link(cuda, step.site.line - 1, step.id)
        for step in program
        if cuda and step.site.method != "prepare"
        if any(code.startswith(origin.code) for origin in step.site.citations)
        if Link(path, line, step.id) in _origins(session, unit, step, texts)
    ]


def _by_profile(session: Session, path: Path, line: int) -> list[Link]:
    """For hand-written CUDA, only a run shows which line launches which kernel."""
    runs = (run for profile in session.board.profiles_of(path) for run in profile.runs)
    hotspots = (hotspot for run in runs for hotspot in run.hotspots if hotspot.cuda)
    ends = ((h.place, c, h.step) for h in hotspots for c in (h.cuda, h.culprit) if h.place and c)
    return [
        Link(Path(there.file), there.line - 1, step)
        for python, cuda, step in ends
        for here, there in ((python, cuda), (cuda, python))
        if (Path(here.file), here.line - 1) == (path, line)
    ]


def counterparts(session: Session, path: Path, line: int) -> list[Link]:
    units = session.index.depending_on(path)
    links = [link for unit in units for link in _by_steps(session, unit, path, line)]
    places = {(link.path, link.line): link for link in links or _by_profile(session, path, line)}
    return [*places.values()]
