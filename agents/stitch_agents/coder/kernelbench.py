"""Exports a generated module as the one file with a `ModelNew` that KernelBench loads."""

import os
from pathlib import Path

from stitch_compiler.emit.templating import render
from stitch_runtime.build import units_of
from stitch_runtime.record import read_record, text_hash

_CHECKSUM = "\n\n# Checksum of the text above: "


def _literal(text: str) -> str:
    """Readable where it can be."""
    is_plain = "'''" not in text and text.endswith("\n") and text.replace("\n", "").isprintable()
    return f"r'''{text}'''" if is_plain else repr(text)


def _text(path: Path) -> str:
    """Bytes that are not UTF-8, as in a Latin-1 file, stay bytes: `unpack` writes them back."""
    return path.read_text("utf-8-sig", "surrogateescape")


def path_of(wrapper: Path) -> Path:
    return wrapper.with_name(f"{wrapper.stem.removesuffix('_cuda')}_kernelbench.py")


def is_edited(path: Path) -> bool:
    """Whether the file exists and is not what `export` gave."""
    if not path.is_file():
        return False
    text, _, checksum = _text(path).rpartition(_CHECKSUM)
    return checksum.strip() != text_hash(text.encode(errors="replace").decode())


def export(wrapper: Path, name: str) -> str:
    """The harness runs the file's text from no folder, so it holds all that the module needs."""
    record = read_record(wrapper)
    assert record is not None
    cuda = wrapper.with_suffix(".cu")
    support = {file for texts in units_of(cuda).values() for file in texts}
    sources = [Path(os.path.normpath(wrapper.parent.resolve() / file)) for file in record.sources]
    paths = list(dict.fromkeys([cuda.resolve(), wrapper.resolve(), *sources, *sorted(support)]))
    root = Path(os.path.commonpath([path.parent for path in paths]))
    files = [(path.relative_to(root).as_posix(), _literal(_text(path))) for path in paths]
    text = render("model_new.py.jinja", name=name, files=files, wrapper=files[1][0])
    return f"{text}{_CHECKSUM}{text_hash(text)}\n"
