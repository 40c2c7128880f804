"""Imports a user's Python file by its path, as the module that their own program would get."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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


def import_file(path: Path) -> ModuleType:
    path = path.resolve()
    for module in list(sys.modules.values()):
        if _is_from(module, path):
            return module
    root, package = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        package.insert(0, root.name)
        root = root.parent
    with _searching(root):
        if package and _importable(package[0], root / package[0] / "__init__.py"):
            parent = importlib.import_module(".".join(package))
            name = parent.__name__ + ("" if path.stem == "__init__" else f".{path.stem}")
        elif not package and _importable(path.stem, path):
            name = path.stem
        else:
            name = f"_stitch_source_{digest(str(path))[:12]}"
        return sys.modules.get(name) or _execute(name, path)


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
