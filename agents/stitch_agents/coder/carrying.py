"""Carries the edits of a generated `.cu` file into the draft that is to replace it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stitch_agents.coder import merging
from stitch_agents.coder.compiler import Draft, link_into
from stitch_runtime import support
from stitch_runtime.build import units_of
from stitch_runtime.errors import StitchError
from stitch_runtime.record import read_record, text_hash


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", "surrogateescape")


def _base_name(cuda: Path) -> str:
    """Within a support folder, which is committed with the module. No build takes it for CUDA."""
    return f"generated/{cuda.name}.txt"


def keep_base(cuda: Path, generated: bytes) -> None:
    """The text as it was generated, from which edits are told. Without it none is carried."""
    with suppress(OSError):
        support.write_atomically(
            {cuda.parent / support.folder_name() / _base_name(cuda): generated}
        )


@dataclass(frozen=True)
class Edits:
    cuda: Path
    base: str
    text: str

    @staticmethod
    def of(wrapper: Path) -> "Edits | None":
        """None if the text that the module was generated with is not there."""
        cuda = wrapper.with_suffix(".cu")
        with suppress(OSError, StitchError):
            record = read_record(wrapper)
            # An earlier release had another support folder.
            for path in (folder / _base_name(cuda) for folder in cuda.parent.glob("stitch_*")):
                base = _read(path) if path.is_file() else ""
                if record and text_hash(base) == record.generated.get("cuda"):
                    return Edits(cuda, base, _read(cuda))
        return None

    @property
    def diff(self) -> str:
        return merging.diff(self.base, self.text, self.cuda.name)

    def merged_with(self, draft: Draft) -> merging.Merged:
        return merging.merge(self.base, self.text, _read(draft.cuda), self.cuda.name)

    def write(self, merged: merging.Merged, draft: Draft) -> None:
        """Into the draft, which then needs the user's own headers too."""
        draft.cuda.write_text(merged.text, "utf-8", "surrogateescape")
        home = self.cuda.parent.resolve()
        included = {path for texts in units_of(self.cuda).values() for path in texts}
        link_into(draft.cuda.parent, home, (os.path.relpath(path, home) for path in included))
