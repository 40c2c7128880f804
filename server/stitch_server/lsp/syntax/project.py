"""Follows names and imports from file to file within the workspace."""

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stitch_server.lsp.syntax.outline import Definition, Outline, outline

MAX_DEPTH = 24
"""Of bases and aliases, which in half-typed code may form a circle."""
_NOT_MODULES = {"Parameter", "Buffer", "UninitializedParameter", "PackedSequence", "Function"}

Located = tuple[Path, Definition]


class Project:
    """A view for one question: it reads each file once, so it must not be kept."""

    def __init__(self, read: Callable[[Path], str], roots: Sequence[Path]) -> None:
        self.read, self._roots = read, roots
        self._outlines: dict[Path, Outline] = {}
        self._modules: dict[tuple[Path, str], list[tuple[Path, str]]] = {}
        self._ancestries: dict[tuple[Path, tuple[str, ...], bool], tuple[bool, bool]] = {}

    def outline(self, path: Path) -> Outline:
        if path not in self._outlines:
            self._outlines[path] = outline(self.read(path))
        return self._outlines[path]

    def _search_path(self, folder: Path, dots: int) -> list[Path]:
        if dots:
            return [folder, *folder.parents][dots - 1 : dots]
        top = folder
        while (top / "__init__.py").is_file() and top != top.parent:
            top = top.parent
        roots = (root / sub for root in self._roots for sub in ("", "src"))
        return [*dict.fromkeys([top, *roots])]

    def _files(self, importer: Path, dotted: str) -> list[tuple[Path, str]]:
        """Each file that importing this runs, with the rest of the name within it."""
        key, relative = (importer.parent, dotted), dotted.lstrip(".")
        if key not in self._modules:
            parts, dots = relative.split("."), len(dotted) - len(relative)
            found: list[tuple[Path, str]] = []
            for folder in self._search_path(importer.parent, dots):
                for count in range(0 if dots else 1, len(parts) + 1):
                    stem = folder.joinpath(*parts[:count])
                    options = [stem / "__init__.py", *[Path(f"{stem}.py")] * bool(count)]
                    with suppress(OSError, StopIteration):
                        file = next(filter(Path.is_file, options))
                        found.append((file.resolve(), ".".join(parts[count:])))
                if found:
                    break
            self._modules[key] = found
        return self._modules[key]

    def direct_imports(self, path: Path) -> set[Path]:
        names = (".", *self.outline(path).imported)
        return {file for dotted in names for file, _ in self._files(path, dotted)} - {path}

    def imports(self, starts: Iterable[Path]) -> set[Path]:
        """These files, and all of the workspace's that they import, directly or not."""
        seen, waiting = set[Path](), [*starts]
        while waiting:
            if (path := waiting.pop()) not in seen:
                seen.add(path)
                waiting += self.direct_imports(path)
        return seen

    def resolve(self, path: Path, dotted: str, depth: int = 0) -> Located | str:
        """The workspace class that a name in this file means, or else its full dotted path."""
        own, (head, dot, rest) = self.outline(path), dotted.partition(".")
        if depth > MAX_DEPTH:
            return dotted
        if dotted in own.classes:
            return path, own.classes[dotted]
        if head in own.aliases and head not in own.names:
            return self.resolve(path, own.aliases[head] + dot + rest, depth + 1)
        if head in own.names:
            return self._imported(path, own.names[head] + dot + rest, depth)
        for star in own.stars if depth < MAX_DEPTH // 8 else ():
            found = self._imported(path, star + dotted, depth)
            if not isinstance(found, str) or found.startswith("torch."):
                return dotted if hasattr(builtins, head) else found
        return dotted

    def _imported(self, importer: Path, dotted: str, depth: int) -> Located | str:
        files = [] if dotted.startswith("torch.") else self._files(importer, dotted)
        return self.resolve(*files[-1], depth + 1) if files else dotted

    def _bases(self, path: Path, found: Definition) -> Iterator[Located | str]:
        for base in found.bases:
            imported = self.outline(path).names.get(base)
            is_shadowed = base == found.name and imported
            yield (
                self._imported(path, imported or "", 0) if is_shadowed else self.resolve(path, base)
            )

    def lineage(self, path: Path, found: Definition) -> list[Located]:
        """The class, and then its bases in the workspace."""
        line = [(path, found)]
        for member in line:
            line += (b for b in self._bases(*member) if not isinstance(b, str) and b not in line)
        return line

    def _ancestry(self, path: Path, found: Definition) -> tuple[bool, bool]:
        """Whether its bases make it a module, and whether a `forward` of its own would."""
        line = self.lineage(path, found)
        outer = [base for member in line for base in self._bases(*member) if isinstance(base, str)]
        may_be = any(map(_may_be_module, outer))
        inherits = any(base.has_method("forward") for _, base in line[1:])
        return any(map(_is_torch_module, outer)) or (may_be and inherits), may_be

    def is_module(self, path: Path, found: Definition) -> bool:
        """A base from an unknown library counts if the class has a `forward`."""
        key = path, found.bases, found.name in found.bases
        if key not in self._ancestries:
            self._ancestries[key] = self._ancestry(path, found)
        is_one, may_be = self._ancestries[key]
        return is_one or (may_be and found.has_method("forward"))

    def module_classes(self, path: Path) -> list[Definition]:
        return [
            found for found in self.outline(path).classes.values() if self.is_module(path, found)
        ]

    def class_at(self, path: Path, first: int, last: int) -> Definition | None:
        """The first module class that these lines touch."""
        classes = self.outline(path).classes.values()
        touched = (c for c in classes if c.first_line <= last and first <= c.last_line)
        return next((found for found in touched if self.is_module(path, found)), None)

    def main_class(self, path: Path) -> Definition | None:
        """The one that a bare file name means, and that `get_inputs()` is for."""
        classes = self.module_classes(path)
        used = set[str]().union(*(found.mentions for found in classes))
        top = [c for c in classes if c.name == "Model"] or [
            c for c in classes if c.name not in used
        ]
        return top[0] if len(top) == 1 else None

    def contains(self, path: Path, parent: Definition, name: str) -> bool:
        """Whether `parent` names that class, other than as its base, or names one that does."""
        classes, reached = self.outline(path).classes, [parent]
        for member in reached:
            if name in member.mentions and name not in member.bases:
                return True
            reached += (
                c for c in classes.values() if c.name in member.mentions and c not in reached
            )
        return False


def _is_torch_module(dotted: str) -> bool:
    name = dotted.rpartition(".")[2]
    is_layer = dotted.startswith(("torch.nn.", "nn.")) and name[:1].isupper()
    return is_layer and name not in _NOT_MODULES


def _may_be_module(dotted: str) -> bool:
    head, name = dotted.partition(".")[0], dotted.rpartition(".")[2]
    return not (head in sys.stdlib_module_names or hasattr(builtins, head) or name in _NOT_MODULES)
