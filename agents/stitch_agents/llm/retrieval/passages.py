"""Cuts documents into passages that are short enough to quote."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SUFFIXES = (".md", ".rst", ".txt", ".html", ".htm", ".cu", ".cuh", ".h", ".hpp", ".py")
LENGTH = 1000
"""Characters in a passage, at most. A section with a code example may have four times as many."""


@dataclass(frozen=True)
class Passage:
    source: str
    """The file, and the heading if there is one."""
    text: str


def _as_markdown(page: str) -> str:
    page = re.sub(r"(?is)<(script|style|nav|head)\b.*?</\1>|<!--.*?-->", "", page)
    page = re.sub(r"(?i)</?(p|div|li|tr|pre|br)\b[^>]*>|</h\d>", "\n\n", page)
    page = re.sub(r"(?i)<h\d[^>]*>\s*", "\n\n# ", page)
    return html.unescape(re.sub(r"<[^>]*>", "", page))


def _sections(text: str) -> Iterator[tuple[str, str]]:
    heading, lines, in_code = "", list[str](), False
    for line in text.split("\n"):
        in_code ^= line.startswith("```")
        if not in_code and re.match(r"#+ ", line):
            yield heading, "\n".join(lines)
            heading, lines = line.lstrip("# ").strip(), []
        else:
            lines.append(line)
    yield heading, "\n".join(lines)


def _packed(section: str) -> Iterator[str]:
    if "```" in section and len(section) <= 4 * LENGTH:
        yield section.strip()
        return
    passage = ""
    for paragraph in filter(None, map(str.strip, re.split(r"\n\s*\n", section))):
        for part in re.findall(rf"(?s).{{1,{LENGTH}}}(?:\s|\Z)|.{{1,{LENGTH}}}", paragraph):
            if passage and len(passage) + len(part) > LENGTH:
                yield passage
                passage = ""
            passage = f"{passage}\n\n{part}".strip()
    if passage:
        yield passage


def read_passages(path: Path, name: str) -> list[Passage]:
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace"))
    suffix = path.suffix.lower()
    text = _as_markdown(text) if suffix in (".html", ".htm") else text
    sections = _sections(text) if suffix in (".md", ".html", ".htm") else [("", text)]
    return [
        Passage(f"{name}: {heading}" if heading else name, passage)
        for heading, section in sections
        for passage in _packed(section)
    ]
