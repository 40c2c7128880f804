"""Imports a user's Python file by its path, as the module that their own program would get."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from stitch_runtime.cache import digest


class _FreshLoader(SourceFileLoader):
    """Skips cached bytecode, which hides an edit that keeps the file's size and second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


@contextmanager
def _searching(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _is_from(module: object, path: Path) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path


def _importable(name: str, path: Path) -> bool:
    """Whether `import name` means this file, or this package."""
    if name in sys.modules:
        return _is_from(sys.modules[name], path)
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path


def _reach(path: Path) -> int:
    """How many packages the file's relative imports need above it."""
    levels = re.findall(rb"(?m)^(?:\xef\xbb\xbf)?from[ \t]+(\.+)", path.read_bytes())
    return max(map(len, levels), default=0)


def _is_package(folder: Path) -> bool:
    """Whether `import NAME` means this folder, which may have no `__init__.py`."""
    if (first := folder / "__init__.py").is_file():
        return _importable(folder.name, first)
    if folder.name in sys.modules:
        places = getattr(sys.modules[folder.name], "__path__", None)
    else:
        places = getattr(importlib.util.find_spec(folder.name), "submodule_search_locations", None)
    return folder in [Path(place).resolve() for place in places or ()]


def forget(path: Path) -> None:
    """Have the file run again when it is next imported, under any of its names."""
    path = path.resolve()
    for name, module in list(sys.modules.items()):
        if _is_from(module, path):
            del sys.modules[name]


def import_file(path: Path) -> ModuleType:
    path = path.resolve()
    for module in list(sys.modules.values()):
        if _is_from(module, path):
            return module
    root, package, reach = path.parent, list[str](), _reach(path)
    while ((root / "__init__.py").is_file() or len(package) < reach) and root.name.isidentifier():
        package.insert(0, root.name)
        root = root.parent
    with _searching(root):
        if package and _is_package(root / package[0]):
            parent = importlib.import_module(".".join(package))
            name = parent.__name__ + ("" if path.stem == "__init__" else f".{path.stem}")
        elif not package and _importable(path.stem, path):
            name = path.stem
        else:
            name = f"_stitch_source_{digest(str(path))[:12]}"
        module = sys.modules.get(name) or _execute(name, path)
    if not package:
        _add_dotted_names(module, path)
    return module


def _add_dotted_names(module: ModuleType, path: Path) -> None:
    """`nets/encoder.py` is also `nets.encoder` to a program above it, with no `__init__.py`."""
    for entry in {Path(entry).resolve() for entry in sys.path} & {*path.parents[1:]}:
        parts = path.relative_to(entry).with_suffix("").parts
        folders = path.parents[: len(parts) - 1]
        if any((folder / "__init__.py").exists() for folder in folders):
            continue
        if all(map(str.isidentifier, parts)) and _is_package(folders[-1]):
            with suppress(ImportError):
                parent = importlib.import_module(".".join(parts[:-1]))
                setattr(parent, parts[-1], sys.modules.setdefault(".".join(parts), module))


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path, loader=_FreshLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
