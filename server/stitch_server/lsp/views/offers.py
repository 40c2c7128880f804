"""Code actions and lenses."""

from pathlib import Path

from lsprotocol import types

from stitch_agents.jobs import Target
from stitch_runtime.source.steps import name_at
from stitch_server.lsp import commands
from stitch_server.lsp.choosing import candidates_in, for_class
from stitch_server.lsp.session import Session
from stitch_server.lsp.stitching import TITLE
from stitch_server.lsp.units import Unit
from stitch_server.lsp.views.states import state_of

AGAIN, OPTIMIZE = "Stitch again", "Optimize this kernel"
MAX_CAUSE = 120
KINDS = REWRITE, FIX = types.CodeActionKind.RefactorRewrite, types.CodeActionKind.QuickFix


def _command(session: Session, title: str, name: str, path: Path, *rest: object) -> types.Command:
    return types.Command(title=title, command=name, arguments=[session.documents.uri(path), *rest])


def actions(session: Session, path: Path, params: types.CodeActionParams) -> list[types.CodeAction]:
    start, end, offered = params.range.start, params.range.end, []
    last = end.line - (end.character == 0 and end.line > start.line)
    found = path.suffix != ".cu" and session.project().class_at(path, start.line, last)
    if found and not any(u.candidate == Target(str(path), found.name) for u in session.index.pairs):
        if session.board.is_out_of_date(unit := for_class(session, Target(str(path), found.name))):
            stale = [each for each in params.context.diagnostics if each.code == "stale-pair"]
            again = _command(session, AGAIN, commands.RUN, path, unit.name)
            offered.append(
                types.CodeAction(
                    title=AGAIN, kind=FIX, command=again, diagnostics=stale, is_preferred=True
                )
            )
        run = _command(session, TITLE, commands.RUN, path, found.name)
        offered.append(types.CodeAction(title=TITLE, kind=REWRITE, command=run))
    pairs = candidates_in(session, path) if path.suffix in (".cu", ".cuh") else []
    if pairs and (kernel := name_at(session.documents.text(path), start.line + 1)):
        tune = _command(session, OPTIMIZE, commands.OPTIMIZE, path, pairs[0].name, kernel)
        offered.append(types.CodeAction(title=OPTIMIZE, kind=REWRITE, command=tune))
    wanted = params.context.only
    return [a for a in offered if not wanted or any(f"{a.kind}.".startswith(k) for k in wanted)]


def _row(
    session: Session, unit: Unit, path: Path, line: int, name: str | None
) -> list[types.CodeLens]:
    state, is_pair = state_of(session, unit), unit.candidate is not None
    is_stoppable = session.activities.shown(unit) or unit.key in session.unfinished
    profile = session.board.profiles.get(unit.key)
    has_report = profile and profile.profile and not profile.is_outdated
    fallback = unit.fallback_cause()
    choices = (
        (state and state.text, "", state),
        (fallback and f"last run fell back: {fallback[:MAX_CAUSE]}", "", fallback),
        ("Cancel", commands.CANCEL, is_stoppable),
        (AGAIN if is_pair else TITLE, commands.RUN, not (is_stoppable or unit.declared)),
        ("Verify", commands.VERIFY, is_pair and not is_stoppable),
        ("Profile", commands.PROFILE, not is_stoppable),
        ("Report", commands.REPORT, has_report and session.client.takes(commands.REPORT)),
    )
    at = types.Position(line=line, character=0)
    return [
        types.CodeLens(
            range=types.Range(start=at, end=at),
            command=_command(session, title, command, path, name),
        )
        for title, command, is_offered in choices
        if title and is_offered
    ]


def lenses(session: Session, path: Path) -> list[types.CodeLens]:
    project, rows = session.project(), dict[int, tuple[Unit, str | None]]()
    if path.suffix == ".py":
        own = project.outline(path)
        here = (unit for unit in session.index.pairs if unit.target.path == path)
        named = (
            u.name for u in here if u.name in own.classes or own.defines(u.name) or u.is_installed
        )
        for name in (*(found.name for found in project.module_classes(path)), *named):
            rows[own.line_of(name)] = for_class(session, Target(str(path), name)), name
    for unit in candidates_in(session, path):
        fast = unit.candidate.name if unit.candidate else None
        rows[project.outline(path).line_of(fast) if path.suffix == ".py" else 0] = unit, fast
    return [
        lens
        for line, (unit, name) in sorted(rows.items(), key=lambda row: row[0])
        for lens in _row(session, unit, path, line, name)
    ]
