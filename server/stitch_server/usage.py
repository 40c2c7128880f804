"""How to use a generated module: what it was compiled for, and the lines that switch it on."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stitch_agents.jobs.files import module_name
from stitch_agents.recording.records import Site
from stitch_runtime.record import Record

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def shapes(record: Record) -> str:
    """Such as "x: float32[batch, length, 32]"."""
    return ", ".join(
        f"{leaf['tensor']}: {leaf['dtype']}[{', '.join(map(str, leaf['shape']))}]"
        for leaf in record.argument_tensors()
    )


def lines(wrapper: Path, folder: Path, variable: str = "model", alias: str = "swap") -> list[str]:
    """For a program in that folder."""
    renaming = f" as {alias}" * (alias != "swap")
    return [f"from {module_name(wrapper, folder)} import swap{renaming}", f"{alias}({variable})"]


@dataclass(frozen=True)
class Insertion:
    after: int
    """A line, counted from 1."""
    text: str


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        yield from () if isinstance(node, _SCOPES) else _statements(node)


def _assignment(tree: ast.Module, site: Site) -> ast.stmt | None:
    """The last one to the site's variable, before its line and in its function."""
    scopes = (n for n in ast.walk(tree) if isinstance(n, _SCOPES))
    around = [n for n in scopes if n.lineno <= site.line <= (n.end_lineno or 0)]
    found = None
    for node in _statements(around[-1] if around else tree):
        match node:
            case ast.Assign([target]) | ast.AnnAssign(target) if (node.end_lineno or 0) < site.line:
                names = (
                    n.id
                    for n in ast.walk(target)
                    if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
                )
                found = node if site.variable in names else found
    return found


def insertions(text: str, site: Site, wrapper: Path, *, is_imported: bool) -> list[Insertion]:
    """The import and the call, or nothing if they have no place or are there already.

    A file that the wrapper itself imports must import it late.
    """
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return []
    made = _assignment(tree, site)
    if made is None or re.search(rf"\b{re.escape(wrapper.stem)}\b", text):
        return []
    indent = text.split("\n")[made.lineno - 1][: made.col_offset]
    if indent.strip():  # it follows a colon or a semicolon
        return []
    alias = f"swap_{wrapper.stem.removesuffix('_cuda')}" if re.search(r"\bswap\b", text) else "swap"
    importing, call = lines(wrapper, Path(site.file).parent, site.variable, alias)
    end = made.end_lineno or made.lineno
    imports = [
        n for n in tree.body if isinstance(n, ast.Import | ast.ImportFrom) and n.lineno < end
    ]
    if is_imported or not imports:
        return [Insertion(end, f"{indent}{importing}\n{indent}{call}\n")]
    top = imports[-1].end_lineno or 0
    return [Insertion(top, f"{importing}\n"), Insertion(end, f"{indent}{call}\n")]
