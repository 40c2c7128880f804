"""The two generated files, as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stitch_compiler.emit.cuda import cuda_text
from stitch_compiler.emit.wrapper import record_of, relative, wrapper_text
from stitch_compiler.plan import Plan


@dataclass(frozen=True)
class ModuleText:
    module: str
    cuda: str


def emit(
    plan: Plan, source: Path | str, class_name: str, module: Path, part_of: Sequence[str] = ()
) -> ModuleText:
    """The files for a class of the file or installed module `source`, to be saved as `module`."""
    original = (relative(source, module.parent) if isinstance(source, Path) else source, class_name)
    record = record_of(plan, module.with_suffix(".cu"), original, part_of)
    cuda = f"{cuda_text(plan, module.name, original)}\n{record.stamp()}\n"
    return ModuleText(wrapper_text(record, cuda), cuda)
