"""The two generated files, as text."""

from dataclasses import dataclass
from pathlib import Path

from stitch_compiler.emit.cuda import cuda_text
from stitch_compiler.emit.wrapper import relative, wrapper_text
from stitch_compiler.plan import Plan


@dataclass(frozen=True)
class PairText:
    module: str
    cuda: str


def emit(plan: Plan, source: Path, class_name: str, module: Path) -> PairText:
    """The pair for the class `class_name` of `source`, to be saved as `module` and beside it."""
    original = (relative(source, module.parent), class_name)
    cuda = cuda_text(plan, module.name, original)
    return PairText(wrapper_text(plan, module.with_suffix(".cu"), cuda, original), cuda)
