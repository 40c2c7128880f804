"""What a generated wrapper records about its generated module. This is a stored format."""

import ast
import re
import sys
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict, get_origin

from stitch_runtime.cache import digest
from stitch_runtime.errors import StitchError

FORMAT = 2
STAMP = "// Stitched for the forward pass "
"""Begins the line of a `.cu` file that ties it to its wrapper."""
OLD = ":old"
"""After a path in `updates`, it names the tensor that `forward` writes to and then replaces."""
_NOTHING = object()

Tree = Any
"""Nested arguments or results, as `stitch_runtime.trees` spells them."""


class Traced(TypedDict):
    """What `stitch_runtime.tracing` saw at stitching."""

    sizes: dict[str, int]
    varying: list[int]
    """The lengths, at those sizes, of all axes that depend on them."""
    fingerprint: str
    trail: str
    """Locates a difference, for the message alone."""
    orders: NotRequired[dict[str, list[int]]]
    """For each argument that was not contiguous, its axes from the outermost in memory."""


class AliasRecord(TypedDict, total=False):
    """About the calls that may or may not copy. See `aliasing.py`."""

    calls: int
    """How many `forward` makes."""
    flagged: list[int]
    """Those for which the program takes a flag."""
    assumed: dict[int, bool]
    """Those that must, or must not, return an alias."""
    untouched: list[str]
    """The arguments that change only if a flag is true."""
    reshaped: list[tuple[str, str, list[Any]]]
    """An argument, and a method such as `unsqueeze_` that `forward` calls on it, with its axes."""


@dataclass(frozen=True)
class Record:
    format: int
    precision: str
    original: tuple[str, str]
    """The class's file, relative to the wrapper, or its installed module; and its name."""
    cuda: str
    sources: dict[str, str]
    """The `source_hash` of each user's file whose code ran, for tools that cannot trace."""
    generated: dict[str, str]
    """The `text_hash` of "cuda" and of "module", as they were written."""
    sizes: dict[str, tuple[int, int | None]]
    """The least and greatest value of each run-time size."""
    arguments: dict[str, Tree]
    returns: Tree
    traces: list[Traced]
    """One at the example's sizes. If `forward` branches on a size, more for sizes 0 and 1."""
    conditions: list[str] = field(default_factory=list)
    """Python expressions over the sizes that must hold."""
    ties: list[list[str]] = field(default_factory=list)
    """Paths that led to one tensor, which the program reads through one of them."""
    updates: dict[str, str] = field(default_factory=dict)
    """For each input that changes, but not in place, the output that holds its new value."""
    constants: dict[str, Tree] = field(default_factory=dict)
    """Weights that are literals in the source."""
    fallbacks: dict[str, dict[str, Tree]] = field(default_factory=dict)
    """Per external step: the operator, its "args" and "kwargs", and its "results"."""
    rebound: list[str] = field(default_factory=list)
    """State that `forward` replaces by another tensor."""
    aliasing: AliasRecord = field(default_factory=AliasRecord)
    needs: list[str] = field(default_factory=list)
    """What the kernels take for granted. See `requirements.py`."""
    served: dict[str, Any] = field(default_factory=dict)
    """Has "training" if it is for that mode, and "autocast" as a type of device and of element."""
    part_of: tuple[str, ...] = field(default_factory=tuple)
    """For a submodule: its parent's file and class, and the pattern that chose it."""
    choices: dict[str, dict[str, str]] = field(default_factory=dict)
    """For the GPU that it was planned for, what each choice came to. Stitching again keeps them."""
    switches_at: list[int] = field(default_factory=list)
    """Batch sizes from which on its kernels compute in another way, for the Verifier to try."""
    format_1: dict[str, Any] = field(default_factory=dict)
    """The "modules" and "globals" that format 1 has in place of traces. See `format_1.py`."""

    @staticmethod
    def parse(data: dict[str, Any]) -> "Record":
        version = data.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise StitchError(
                f"This wrapper has format {version}, and this Stitch reads up to {FORMAT}. "
                "Upgrade stitch-ls."
            )
        try:
            record = Record(**_migrated(**data) if version == 1 else data)
            if record.format > 1 and not _are_traces(record.traces):
                raise TypeError("its traces are incomplete")
            for each in fields(Record):
                kind = get_origin(each.type) or each.type
                if kind in (int, str, list, dict) and type(getattr(record, each.name)) is not kind:
                    raise TypeError(f"{each.name} has another type")
            if not all(isinstance(name, str) for name in (*record.original, *record.sources)):
                raise TypeError("a file's name is no string")
        except TypeError as error:
            raise StitchError(
                f"The wrapper's RECORD is damaged ({error}). Stitch again."
            ) from error
        return record

    def stamp(self) -> str:
        return STAMP + (self.traces[0]["fingerprint"] if self.format > 1 else "")

    def as_dict(self) -> dict[str, Any]:
        """The fields, without those that are optional and empty."""
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if f.default_factory is MISSING or getattr(self, f.name)
        }

    def open_axes(self) -> list[tuple[str, int]]:
        """The arguments' axes that are run-time sizes, other than the batch."""
        axes = (
            (leaf, axis) for leaf in self.argument_tensors() for axis in enumerate(leaf["shape"])
        )
        return [(leaf["tensor"], d) for leaf, (d, size) in axes if str(size).startswith("length")]

    def argument_tensors(self) -> list[Tree]:
        """Each has its name as "tensor", its "dtype" and its "shape"."""
        waiting, found = list(self.arguments.values()), []
        for tree in waiting:
            if isinstance(tree, dict) and "shape" in tree and isinstance(tree.get("tensor"), str):
                found.append(tree)
            elif isinstance(tree, dict | list | tuple):
                waiting += tree.values() if isinstance(tree, dict) else tree
        return found

    def changed_sources(self, folder: Path) -> list[str]:
        """The captured files whose code differs now."""
        return [name for name, was in self.sources.items() if not _holds(folder / name, was)]


def _migrated(modules: Any, globals: Any = None, state: Any = None, **rest: Any) -> dict[str, Any]:
    """The `.cu` file says what `state` did."""
    return rest | {"traces": [], "format_1": {"modules": modules, "globals": globals or {}}}


def _are_traces(traces: list[Traced]) -> bool:
    return bool(traces) and all(Traced.__required_keys__ <= set(traced) for traced in traces)


def _holds(path: Path, hashed: str) -> bool:
    """A file from outside the project does not move with it, and may be imported elsewhere."""
    if path.exists():
        return source_hash(path) == hashed
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    namesakes = (Path(f) for f in files if isinstance(f, str) and f.endswith(f"/{path.name}"))
    return hashed in map(source_hash, namesakes)


def read_record(wrapper: Path) -> Record | None:
    """The wrapper's record, read without running it. None if the file is not a wrapper."""
    try:
        for statement in ast.parse(wrapper.read_bytes()).body:
            match statement:
                case ast.Assign([ast.Name("RECORD")], ast.Dict() as value):
                    data = ast.literal_eval(value)
                    return Record.parse(data) if "format" in data and "cuda" in data else None
    except (OSError, SyntaxError, ValueError, TypeError, RecursionError):
        pass
    return None


def text_hash(text: str) -> str:
    """Ignores line endings, a byte-order mark, and the line that holds these hashes."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return digest(re.sub(r'(?m)^    "generated": .*$', "", text))[:16]


def _spell(tree: ast.AST) -> str:
    """Like `ast.dump`, but the same in every Python, which adds fields that stay empty.

    It does not recurse, since a long sum or chain of `elif` is a very deep tree.
    """
    said: list[str] = []
    waiting: list[tuple[str, object]] = [("", tree)]
    while waiting:
        before, node = waiting.pop()
        if isinstance(node, list):
            opening, closing, parts = "[", "]", [("", n) for n in node if _affects_forward(n)]
        elif isinstance(node, ast.AST):
            opening, closing = f"{type(node).__name__}(", ")"
            parts = [(f"{k}=", v) for k, v in ast.iter_fields(node) if v is not None and v != []]
        else:
            said.append(before if node is _NOTHING else before + repr(node))
            continue
        said.append(before + opening)
        waiting.append((closing, _NOTHING))
        waiting += [("," * (n > 0) + key, part) for n, (key, part) in enumerate(parts)][::-1]
    return "".join(said)


def _affects_forward(node: object) -> bool:
    match node:
        case ast.Expr(ast.Constant()) | ast.If(ast.Compare(ast.Name("__name__"))):
            return False
        case ast.FunctionDef("get_inputs" | "get_init_inputs"):
            return False
        case ast.FunctionDef(name) if name.startswith("get_inputs_for_"):
            return False
    return True


def source_hash(path: Path) -> str:
    """Ignores layout, comments, docstrings, example inputs and the `__main__` block."""
    try:
        return digest(_spell(ast.parse(path.read_bytes())))[:16]
    except (OSError, SyntaxError, ValueError):
        return ""
