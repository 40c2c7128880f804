"""Writes a pair as the one file, with a class `ModelNew`, that KernelBench's harness loads."""

import os
from pathlib import Path

from stitch_agents.coder.compiler import write_unless_changed
from stitch_agents.jobs import JobError, Status
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.state import State
from stitch_compiler.emit.templating import render
from stitch_runtime.build import units_of
from stitch_runtime.record import read_record


def _literal(text: str) -> str:
    """Readable where it can be."""
    is_plain = "'''" not in text and text.endswith("\n") and text.replace("\n", "").isprintable()
    return f"r'''{text}'''" if is_plain else repr(text)


def _text(path: Path) -> str:
    """Bytes that are not UTF-8, as in a Latin-1 file, stay bytes: `unpack` writes them back."""
    return path.read_text("utf-8-sig", "surrogateescape")


def write_model_new(state: State, model: ModelUnderTest, wrapper: Path) -> None:
    """The harness runs the file's text from no folder, so it holds all that the pair needs."""
    record = read_record(wrapper)
    assert record is not None
    cuda = wrapper.with_suffix(".cu")
    support = {file for texts in units_of(cuda).values() for file in texts}
    sources = [Path(os.path.normpath(wrapper.parent.resolve() / name)) for name in record.sources]
    paths = list(dict.fromkeys([cuda.resolve(), wrapper.resolve(), *sources, *sorted(support)]))
    root = Path(os.path.commonpath([path.parent for path in paths]))
    files = [(path.relative_to(root).as_posix(), _literal(_text(path))) for path in paths]
    text = render("model_new.py.jinja", name=model.name, files=files, wrapper=files[1][0])
    out = wrapper.with_name(f"{wrapper.stem.removesuffix('_cuda')}_kernelbench.py")
    try:
        write_unless_changed(state, {out: text.encode()})
    except OSError as error:
        message = f"{out} cannot be written: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, model.target.file) from error
    state.files = {**(state.files or {}), "kernelbench": str(out)}
