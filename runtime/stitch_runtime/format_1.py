"""Migrates a record of format 1, which has hashes of text and spelled values, and no fingerprint.

A module that agrees with all of those is taken for the one that was stitched. Its trace then stands
in for the missing one, so that later changes are noticed as they are in any other generated module.
Code in files that it has no hash of may have changed too, which `format_1_trial.py` looks for.
"""

import enum
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from stitch_runtime import paths
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Record, Traced
from stitch_runtime.tracing.reads import is_machinery

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, type(None))


def blank_trace(sizes: dict[str, int]) -> Traced:
    """Sizes 0 and 1 may take branches of their own, and so speak for no other."""
    usual = {name: max(size, 2) for name, size in sizes.items()}
    return Traced(sizes=usual, varying=[*usual.values()], fingerprint="", trail="")


def check(record: Record, folder: Path, module: torch.nn.Module, original: type) -> None:
    if changed := record.changed_sources(folder):
        raise NotCompiledError(f"{changed[0]} changed after it was stitched")
    for name in dir(original):
        method = inspect.getattr_static(original, name)
        is_own = inspect.isfunction(method) and not hasattr(torch.nn.Module, name)
        if is_own and inspect.getattr_static(module, name) is not method:
            raise NotCompiledError(f"{name} is overridden")
    for class_name, values, places in record.format_1["modules"]:
        for path in places:
            part = paths.resolve(module, path)
            if path and (type(part).__name__ != class_name or "forward" in vars(part)):
                raise NotCompiledError(f"{path} is no longer the {class_name} that was compiled")
            for name, expected in values.items():
                _expect(f"{path}.{name}".lstrip("."), _attribute(part, name), expected)
    for path, values in record.format_1["globals"].items():
        variables = paths.namespace(type(paths.resolve(module, path)))
        for name, expected in values.items():
            _expect(f"the global {name}", _spell(paths.resolve(variables, name)), expected)


def unrecorded(record: Record, folder: Path, files: Iterable[str]) -> list[str]:
    """The names of those files, whose code ran, that the record says nothing about."""
    known = {(folder / name).resolve() for name in record.sources}
    ran = (Path(file) for file in files if not is_machinery(file))
    return sorted(path.name for path in ran if path.is_file() and path.resolve() not in known)


def _expect(name: str, actual: str, expected: str) -> None:
    if actual != expected:
        raise NotCompiledError(f"{name} is {actual}, and was compiled as {expected}")


def _attribute(part: torch.nn.Module, name: str) -> str:
    if name == "_modules":
        return str(len(part._modules))
    if name != "_forward_pre_hooks":
        return _spell(paths.resolve(part, name))
    return ", ".join(
        _spell(hook) + _spell({k: v for k, v in vars(hook).items() if v is not None})
        for hook in part._forward_pre_hooks.values()
    )


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list | set | frozenset | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def _spell(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spell, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_spell, value)))}}}"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_spell(item)}' for key, item in value.items())}}}"
    if value is paths.MISSING or _is_plain(value):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return "<tensor>"
    if inspect.isfunction(value):
        cells, code = [cell.cell_contents for cell in value.__closure__ or ()], value.__code__
        known = list(filter(_is_plain, [*cells, *(value.__defaults__ or ())]))
        if value.__name__ == "<lambda>":
            known += [code.co_names, [c for c in code.co_consts if c is not None and _is_plain(c)]]
        return f"<{value.__name__}{_spell(known) if known else ''}>"
    if hasattr(value, "func") and hasattr(value, "keywords"):
        return f"<partial{_spell([value.func, getattr(value, 'args', ()), value.keywords])}>"
    named = inspect.isroutine(value) or inspect.isclass(value)
    return f"<{getattr(value, '__name__', '') if named else type(value).__name__}>"
