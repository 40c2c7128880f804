"""The functions that state a forward pass, `stitch::define` and its layers, cut into statements."""

import re
from functools import cached_property

from stitch_runtime.source.definitions import Definition, Piece, cut, masked, string_at

STEP_METHODS = ("step", "prepare", "external")
CALL = r'\b(?P<object>\w+)\s*\.\s*(?P<method>\w+)\s*(?:<[^(){};]*>)?\s*\(\s*(?=")'
"""A call of a method of `Program`, up to the name that it gives. For masked text."""

_DECLARATION = re.compile(r"(?!else\b)\w[\w\s:<>]*?[\s>](\w+)\s*=(?:\s*\w+\.(\w+))?")
_TAKES_PROGRAM = re.compile(r"[^(){};]*\([^(){};]*\bProgram\b[^(){};]*\)\s*\{")


class Statement(Piece):
    """It declares a variable, or adds steps, or does neither."""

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
        found = (call for call in re.finditer(CALL, self._mask) if call["method"] in STEP_METHODS)
        ids = ((string_at(self.text, call.end()), call["method"]) for call in found)
        return {name: method for name, method in ids if name is not None}

    @property
    def steps(self) -> list[str]:
        """Those of the forward pass, as against preparations."""
        return [name for name, method in self.calls.items() if method != "prepare"]


def states_steps(definition: Definition) -> bool:
    """Whether it is a whole function that takes a `Program`: `stitch::define`, or a layer's."""
    return bool(_TAKES_PROGRAM.match(definition.code)) and definition.code.endswith("}")


def body_of(function: Definition) -> tuple[str, list[Statement], str]:
    """What comes before its statements, the statements, and what comes after."""
    code = masked(function.text)
    start, end = code.index("{") + 1, code.rindex("}")
    end = max(start, len(function.text[:end].rstrip()))
    statements = [Statement(piece) for piece in cut(function.text[start:end])]
    return function.text[:start], statements, function.text[end:]
