"""Cuts CUDA source into its definitions.

It counts brackets and does not parse C++. The pieces always join back into the very same text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

DEFINE = "stitch::define"

_INERT = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?(?:\*/|\Z) | \bR"(\w*)\(.*?\)\1" | "(?:\\.|[^"\\\n])*"
    | (?<![0-9A-Fa-f])'(?:\\.|[^'\\\n])*'""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"#(?:\\\n|[^\n])*")
_SCOPE = re.compile(r'(?:(?:inline\s+)?namespace[\s\w:]*|extern\s*"[ ]*"\s*)\{|\}')
_ENDS = re.compile(r";(?!\s*else\b)|\}(?!\s*(?:[;,.)]|else\b))")
_DECORATION = re.compile(
    r"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__|__align__|alignas)\s*"
    r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\btemplate\s*<(?:[^<>]|<[^<>]*>)*>"
)
_NAMES = (
    re.compile(r"#\s*define\s+(\w+)"),
    re.compile(r"(?:struct|class|union|enum(?:\s+class)?)\s+(\w+)\s*[{:;<]"),
    re.compile(r"(?:using|namespace)\s+(\w+)\s*="),
    re.compile(r"(?!#|using\b|namespace\b)[^(=\[{;]*?[\s*&>]([\w:]+)\s*(?:<[^(]*>)?\s*[(=\[{;]"),
)
_STRING = re.compile(r'"((?:\\.|[^"\\\n])*)"')
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")


def read_source(path: Path) -> str:
    """Without a byte-order mark, and with plain line ends."""
    return path.read_text("utf-8-sig", "replace")


def string_at(text: str, position: int) -> str | None:
    """The value of the string literal that opens here."""
    if not (found := _STRING.match(text, position)):
        return None
    data = found[1].encode(errors="replace")
    return _ESCAPE.sub(lambda e: e[2] or bytes([int(e[1], 8)]), data).decode(errors="replace")


def masked(text: str) -> str:
    """With comments, and what is between quotes, blanked out. Every position stays."""

    def blank(found: re.Match[str]) -> str:
        spaces = re.sub(r"[^\n]", " ", found[0])
        return spaces if found[0][0] == "/" else f'"{spaces[2:]}"'

    return _INERT.sub(blank, text)


@dataclass(frozen=True)
class Piece:
    text: str
    """With the comments and blank lines before it."""

    @cached_property
    def _mask(self) -> str:
        return masked(self.text)

    @property
    def code(self) -> str:
        return self._mask.strip()

    @property
    def lead(self) -> str:
        return self.text[: len(self._mask) - len(self._mask.lstrip())]

    @property
    def bare(self) -> str:
        """The same for two pieces that differ only in layout and in the comments around them."""
        return "".join(self.text[len(self.lead) : len(self._mask.rstrip())].split())

    @cached_property
    def words(self) -> frozenset[str]:
        """The names that it uses, members aside."""
        return frozenset(re.findall(r"(?<![\w.])[A-Za-z_]\w*", self.code))

    def first_string(self) -> str | None:
        quote = self._mask.find('"')
        return string_at(self.text, quote) if quote >= 0 else None


class Definition(Piece):
    @cached_property
    def name(self) -> str | None:
        """None for a prototype, and for whatever else defines nothing."""
        head = _DECORATION.sub(" ", self.code).strip()
        if head.endswith(");") and not set(head.partition("(")[0]) & {"=", "{"}:
            return None
        return next((found[1] for pattern in _NAMES if (found := pattern.match(head))), None)

    @cached_property
    def _qualifiers(self) -> set[str]:
        """Where a function runs. Empty for anything else."""
        head = re.match(r"[^#(={;]*\(", _DECORATION.sub(" ", self.code))
        return set(re.findall(r"\b__(?:global|device|host)__\b", head[0])) if head else set()

    @property
    def is_kernel(self) -> bool:
        return self.name is not None and "__global__" in self._qualifiers

    @property
    def is_device_code(self) -> bool:
        """A function that runs only on the GPU."""
        return bool(self._qualifiers) and "__host__" not in self.words

    @property
    def opens_or_closes_scope(self) -> bool:
        return bool(_SCOPE.fullmatch(self.code))


def end_of(code: str, start: int) -> int:
    """Where the definition or statement that starts here ends, in masked text."""
    if whole := _DIRECTIVE.match(code, start) or _SCOPE.match(code, start):
        return whole.end()
    depth = 0
    for mark in re.compile(r"[(\[{}\]);]").finditer(code, start):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0 or (depth == 0 and _ENDS.match(code, mark.start())):
            return mark.end()
    return len(code)


def cut(text: str) -> list[str]:
    """The definitions of a file, or the statements of a block."""
    code, pieces, done = masked(text), [], 0
    while start := re.compile(r"\S").search(code, done):
        end = end_of(code, start.start())
        remark = re.compile(r"[ \t]*//[^\n]*").match(text, end)
        end = remark.end() if remark else end
        pieces.append(text[done:end])
        done = end
    return pieces + [text[done:]] * (done < len(text))


def definitions(text: str) -> list[Definition]:
    return [Definition(piece) for piece in cut(text)]


def joined(pieces: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def reached(known: Sequence[Definition], users: Iterable[Piece]) -> list[Definition]:
    """The definitions that these pieces use, directly or not, in the order of the file."""
    words = {word for user in users for word in user.words}
    while more := {w for d in known if d.name in words for w in d.words} - words:
        words |= more
    return [definition for definition in known if definition.name in words]
