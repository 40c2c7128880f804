"""Cuts `stitch::define` into its statements, and finds what stands on a line of a `.cu` file."""

import re
from collections.abc import Sequence
from functools import cached_property

from stitch_runtime.source.definitions import DEFINE, Definition, Piece, cut, definitions, masked

_DECLARATION = re.compile(r"[\w\s:<>]*?(\w+)\s*=(?:\s*\w+\.(\w+))?")
_CALL = re.compile(r"\bp\.(\w+)\s*(?:<[^(]*>)?\s*\(")


class Statement(Piece):
    """Of `stitch::define`. It declares a variable, or adds steps, or does neither."""

    @cached_property
    def _declared(self) -> re.Match[str] | None:
        return _DECLARATION.match(self.code)

    @property
    def variable(self) -> str | None:
        return self._declared[1] if self._declared else None

    @property
    def role(self) -> str | None:
        """The method that declares it, such as "temp" or "view"."""
        return self._declared[2] if self._declared else None

    @cached_property
    def calls(self) -> dict[str, str]:
        """The method, such as "step" or "external", that adds each of its steps, by id."""
        found = () if self._declared else _CALL.finditer(self._mask)
        ids = ((self.first_string(call.end()), call[1]) for call in found)
        return {name: method for name, method in ids if name is not None}

    @property
    def steps(self) -> list[str]:
        """Those of the forward pass, as against preparations."""
        return [name for name, method in self.calls.items() if method != "prepare"]


def body_of(function: Definition) -> tuple[str, list[Statement], str]:
    """What comes before its statements, the statements, and what comes after."""
    code = masked(function.text)
    start, end = code.index("{") + 1, code.rindex("}")
    end = max(start, len(function.text[:end].rstrip()))
    statements = [Statement(piece) for piece in cut(function.text[start:end])]
    return function.text[:start], statements, function.text[end:]


def _piece_at(pieces: Sequence[Piece], offset: int) -> tuple[int, int]:
    """The index of the piece that holds this offset, and the offset within that piece."""
    for index, piece in enumerate(pieces):
        if offset < len(piece.text):
            return index, offset
        offset -= len(piece.text)
    return len(pieces), 0


def name_at(text: str, line: int) -> str | None:
    """The kernel, launcher or step on this line, which is counted from 1."""
    lines = text.split("\n")
    offset = len("\n".join(lines[:line]).rstrip()) - 1
    found = definitions(text)
    index, offset = _piece_at(found, offset)
    if not (0 < line <= len(lines) and lines[line - 1].strip() and index < len(found)):
        return None
    if (definition := found[index]).name != DEFINE:
        return definition.name if definition.is_kernel or "<<<" in definition.code else None
    if not definition.code.endswith("}"):
        return None
    head, statements, _ = body_of(definition)
    index = _piece_at(statements, offset - len(head))[0] if offset >= len(head) else len(statements)
    return next((step for statement in statements[index:] for step in statement.steps), None)
