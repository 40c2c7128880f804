"""Cuts a long program into parts, which compile side by side and are cached one by one.

nvcc takes one core for a file, however many kernels it has. The cuts depend on the text alone, so
every machine builds what was verified. Nothing is defined twice, and no part uses a name of
another's, except that the last, which holds `stitch::define` and the layers' functions, takes the
launchers. Kernels keep their lines, and their machine code is that of a whole build.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stitch_runtime.source.definitions import DEFINE, Definition, definitions, joined
from stitch_runtime.source.statements import states_steps

KERNELS = 16
"""In one part. With fewer, most of nvcc's time would go to reading the headers again."""

_SUPPORT = re.compile(r'#\s*include\s*"(?=stitch_[0-9a-f]{8}/[\w/]+\.cuh")')
_OPENING = re.compile(r"#\s*include\s*<[^>\n]*>|using\s+namespace\s+[\w:]+\s*;")
_LAUNCHER = re.compile(r"void\s+\w+\s*\(\s*const\s+(?:stitch::)?Launch\s*&[^(){}]*\)(?=\s*\{)")
_ACTS_UNNAMED = re.compile(r"#(?!\s*pragma\s+unroll\b)|\b(?:operator|_Pragma|__COUNTER__)\b")
_UNQUOTABLE = re.compile(r'["\\\n\r]')


@dataclass(frozen=True)
class Part:
    head: str
    """The includes, and any prototypes."""
    line: int
    """Of the file, on which the body starts."""
    body: str

    def text(self, source: Path) -> bytes:
        """It can be compiled in any folder, and its kernels keep their lines in `source`."""
        folder, name = (os.fsencode(path).decode("latin-1") for path in (source.parent, source))
        head = _SUPPORT.sub(lambda found: f"{found[0]}{folder}/", self.head)
        return f'{head}\n#line {self.line} "{name}"\n{self.body}\n'.encode("latin-1")

    def host_code(self) -> str:
        """All but the bodies of its kernels."""
        return "".join(
            _signature(piece) if piece.is_kernel else piece.text[len(piece.lead) :]
            for piece in definitions(self.head + self.body)
        )


def _signature(kernel: Definition) -> str:
    code = kernel.code
    braces = (found.start() for found in re.finditer("{", code))
    return code[: next((n for n in braces if code.count("(", 0, n) == code.count(")", 0, n)), None)]


def _is_opening(piece: Definition) -> bool:
    """A header of the user's own may hold state, of which each part would get a copy."""
    return bool(_OPENING.fullmatch(piece.code) or _SUPPORT.match(piece.text, len(piece.lead)))


def _is_plain(piece: Definition) -> bool:
    """Whether it can affect only the code that names it."""
    return bool(piece.name and piece.name.isidentifier() and not _ACTS_UNNAMED.search(piece.code))


def _runs(pieces: Sequence[Definition], least: int) -> Iterator[Sequence[Definition]]:
    """Each has enough kernels, and goes on as far as the last use of anything that it defines."""
    last_use = {word: index for index, piece in enumerate(pieces) for word in piece.words}
    start = reach = kernels = 0
    for index, piece in enumerate(pieces):
        reach = max(reach, last_use.get(piece.name or "", index))
        kernels += piece.is_kernel
        if (kernels >= least and reach == index) or index == len(pieces) - 1:
            yield pieces[start : index + 1]
            start, kernels = index + 1, 0


def _prototypes(pieces: Sequence[Definition], forward: Sequence[Definition]) -> list[str] | None:
    """Of what the forward pass uses, if all of that is launchers."""
    words = {word for function in forward for word in function.words}
    used = [_LAUNCHER.match(piece.code) for piece in pieces if piece.name in words]
    return [f"{found[0]};" for found in used if found] if all(used) else None


def partition(source: Path, content: bytes, kernels: int = KERNELS) -> list[Part]:
    """None at all if the program is short, or if a cut could change what it means.

    `kernels` is the least in a part. If that is one, no program is too short.
    """
    text = content.removeprefix(b"\xef\xbb\xbf").decode("latin-1")
    if (kernels > 1 and text.count("__global__") <= kernels) or _UNQUOTABLE.search(str(source)):
        return []
    pieces = [piece for piece in definitions(text) if piece.code]
    start = next((index for index, piece in enumerate(pieces) if not _is_opening(piece)), None)
    if start is None or pieces[-1].name != DEFINE:
        return []
    end = len(pieces) - 1
    while end > start and states_steps(pieces[end - 1]):
        end -= 1
    head, middle = joined(pieces[:start]), pieces[start:end]
    prototypes, runs = _prototypes(middle, pieces[end:]), list(_runs(middle, kernels))
    if not all(map(_is_plain, middle)) or prototypes is None or len(runs) < min(kernels, 2):
        return []

    parts, line = [], 1 + head.count("\n")
    for body in map(joined, runs):
        parts.append(Part(head, line, body))
        line += body.count("\n")
    rest = text[len(joined(pieces[:end])) :]  # a last comment too, which may be unclosed
    return [*parts, Part("\n".join([head, *prototypes]), line, rest)]
