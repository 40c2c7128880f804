"""Spells a program's values as Python that makes their like, with none of the user's data in it."""

import enum
import functools
import inspect
import keyword
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import torch

from stitch_agents.jobs.workers.environment import is_secret
from stitch_runtime.trees import fields_of

MAX_ITEMS, MAX_DEPTH = 128, 12
"""More than this is data, and no setting."""
_IS_SCRIPT = re.compile(r"^__(mp_)?main__$|(^|\.)(test_|conftest)")
_WORD = re.compile(r"[\w.:,>+ -]{1,40}", re.ASCII)

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class UnspellableError(Exception):
    """The message names the value."""


def _pattern(tensor: torch.Tensor, shape: str, dtype: str) -> str | None:
    """For masks and positions, which random values would take out of their domain."""
    low, high, is_float = tensor.min(), tensor.max(), tensor.is_floating_point()
    if tensor.ndim and not is_float and tensor.dtype != torch.bool and low != high:
        positions = torch.arange(tensor.shape[-1], device=tensor.device)
        if (tensor == positions).all():
            return f"torch.arange({len(positions)}{dtype}).expand({shape}).clone()"
    is_additive = is_float and high == 0 and (low == 0 or low <= -1e4)
    if not (is_additive or low == high == 1 or (low >= 0 and high <= 1 and tensor.numel() > 1)):
        return None
    marked = tensor != 0
    if not (tensor[marked] == (low if is_additive else 1)).all():
        return None
    value = _number(low.item() if is_additive else high.item())
    full = f"torch.full({shape}, {value}{dtype})"
    if min(tensor.shape[-2:], default=0) > 1 and tensor.ndim > 1:
        ones, offset = torch.ones_like(marked), tensor.shape[-1] - tensor.shape[-2]
        for method, diagonal in (("tril", offset), ("triu", offset + 1)):
            if marked.equal(getattr(ones, method)(diagonal)):
                return f"{full}.{method}({diagonal})"
    # Of a padding mask, the part that lets a token through. The Verifier pads it again.
    is_open = not is_additive and marked.flatten()[0]
    return full if is_open else f"torch.zeros({shape}{dtype})"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _tensor(tensor: torch.Tensor) -> str:
    """Of integers it keeps the range, since they may be indices."""
    shape = str(list(tensor.shape))
    dtype = f", dtype={tensor.dtype}" * (tensor.dtype != torch.float32)
    if tensor.numel() == 0 or tensor.is_complex() or tensor.is_meta:
        return f"torch.zeros({shape}{dtype})"
    if pattern := _pattern(tensor, shape, dtype):
        return pattern
    if tensor.is_floating_point():
        return f"torch.{'rand' if tensor.min() >= 0 else 'randn'}({shape}{dtype})"
    least, greatest = min(int(tensor.min()), 0), int(tensor.max())
    if greatest >= 0 and (tensor[tensor < 0] == least).all():  # a marker, as -100 is among labels
        least = 0
    return f"torch.randint({least}, {greatest + 1}, {shape}{dtype})"


class Speller:
    def __init__(self, home: Path, name: str, made: Callable[[Any], Arguments | None]) -> None:
        """`home` is the class's file, and `name` imports it. `made` has how a module was built."""
        self._home, self._name, self._made = home, name, made
        self._bound: dict[str, tuple[str, str]] = {}
        self._found: dict[tuple[str, ...], bool] = {}

    def imports(self, code: str) -> list[str]:
        """The lines that this code needs."""
        used = ((alias, *place) for alias, place in self._bound.items() if alias in code)
        return sorted(f"from {m} import {n}" + f" as {a}" * (a != n) for a, m, n in used)

    def _module_of(self, value: Any) -> str | None:
        """None for what only the script itself has."""
        name = getattr(value, "__module__", None) or ""
        file = getattr(sys.modules.get(name), "__file__", None)
        if not name or "<" in value.__qualname__:
            return None
        if _IS_SCRIPT.search(name) or name.startswith("_stitch_source_"):
            return self._name if file and Path(file).resolve() == self._home else None
        return name

    def _global(self, value: Any) -> str | None:
        """A class or a function, by a name that can be imported."""
        short = getattr(value, "__name__", "")
        for space in (torch.nn, torch.nn.functional, torch):
            if getattr(space, short, None) is value:
                return f"{space.__name__}.{short}"
        if (module := self._module_of(value)) is None:
            return None
        first, dot, rest = value.__qualname__.partition(".")
        alias = first
        while self._bound.setdefault(alias, (module, first)) != (module, first):
            alias += "_"
        return f"{alias}{dot}{rest}"

    def _is_in_code(self, *spellings: str) -> bool:
        """Whether an imported file has one of these. The script itself does not count."""
        if spellings not in self._found:
            found, quoted = False, [spelling.encode(errors="replace") for spelling in spellings]
            modules = [m for name, m in [*sys.modules.items()] if not _IS_SCRIPT.search(name)]
            files = (getattr(module, "__dict__", {}).get("__file__") for module in modules[::-1])
            for file in (self._home, *(Path(str(f)) for f in files if str(f).endswith(".py"))):
                with suppress(OSError):
                    found = found or any(map(file.read_bytes().__contains__, quoted))
            self._found[spellings] = found
        return self._found[spellings]

    def _text(self, text: str, where: str) -> str:
        """Kept if the code names it, as it does "gelu". Any other may be a path or a secret."""
        is_torchs = hasattr(torch.nn, text) or hasattr(torch.nn.functional, text)
        is_word = _WORD.fullmatch(text) and not is_secret(where.rpartition(".")[2])
        return (
            f'"{text}"'
            if is_word and (is_torchs or self._is_in_code(f'"{text}"', f"'{text}'"))
            else '""'
        )

    def _key(self, key: str | int, position: int) -> str:
        return repr(key if isinstance(key, int) or self._is_in_code(key) else f"key {position}")

    def arguments(self, given: Arguments, where: str, depth: int = 0) -> list[str]:
        args, kwargs = given
        parts = [self.spell(each, f"{where}[{n}]", depth + 1) for n, each in enumerate(args)]
        for key, value in kwargs.items():
            code = self.spell(value, f"{where}.{key}", depth + 1)
            is_name = key.isidentifier() and not keyword.iskeyword(key)
            parts.append(f"{key}={code}" if is_name else f"**{{{key!r}: {code}}}")
        return parts

    def call(self, kind: Any, given: Arguments, where: str, depth: int = 0) -> str:
        if (name := self._global(kind)) is None:
            raise UnspellableError(f"{where} is a {kind.__name__}, which cannot be imported")
        return f"{name}({', '.join(self.arguments(given, where, depth))})"

    def _settings(self, value: Any, where: str, depth: int) -> str:
        """An object whose attributes are what matters, such as a config."""
        kind, given = type(value), fields_of(value)
        if given is not None and self._module_of(kind):
            usual = {f.name: f.default for f in fields(value)} if is_dataclass(value) else {}
            given = {k: v for k, v in given.items() if k not in usual or v is not usual[k]}
            return self.call(kind, ((), given), where, depth)
        if hasattr(kind, "from_dict") and hasattr(kind, "to_dict") and self._module_of(kind):
            return f"{self._global(kind)}.from_dict({self.spell(value.to_dict(), where, depth)})"
        if not hasattr(value, "__dict__") or callable(value):
            raise UnspellableError(f"{where} is a {kind.__name__}")
        public = ((k, getattr(value, k, None)) for k in dir(value) if not k.startswith("_"))
        given = {key: item for key, item in public if not inspect.ismethod(item)}
        return self.call(SimpleNamespace, ((), given), where, depth)

    def spell(self, value: Any, where: str, depth: int = 0) -> str:
        """Raises `UnspellableError`."""
        is_container = isinstance(value, tuple | list | dict | set)
        if depth > MAX_DEPTH or (is_container and len(value) > MAX_ITEMS):
            raise UnspellableError(f"{where} is too large to be a setting")
        match value:
            case enum.Enum() if name := self._global(type(value)):
                return f"{name}.{value.name}"
            case None | bool() | int() | torch.dtype():
                return repr(value)
            case float():
                return _number(float(value))
            case str():
                return self._text(value, where)
            case PurePath():
                return self.call(Path, ((), {}), where, depth)
            case torch.device():
                return 'torch.device("cpu")'
            case torch.Tensor():
                code = _tensor(value.detach())
                return (
                    f"torch.nn.Parameter({code})" if isinstance(value, torch.nn.Parameter) else code
                )
            case torch.nn.Module() if given := self._made(value):
                return self.call(type(value), given, where, depth)
            case functools.partial():
                return self.call(
                    type(value), ((value.func, *value.args), value.keywords), where, depth
                )
            case tuple() | list() if fields_of(value) is None:
                items = ", ".join(self.arguments((value, {}), where, depth))
                return (
                    f"[{items}]"
                    if isinstance(value, list)
                    else f"({items}{',' * (len(value) == 1)})"
                )
            case dict() if type(value) is dict and all(type(key) in (str, int) for key in value):
                entries = (
                    f"{self._key(key, n)}: {self.spell(item, f'{where}.{key}', depth + 1)}"
                    for n, (key, item) in enumerate(value.items())
                )
                return f"{{{', '.join(entries)}}}"
            case _ if inspect.isclass(value) or inspect.isroutine(value):
                if inspect.ismethod(value) or (name := self._global(value)) is None:
                    raise UnspellableError(f"{where} is {value.__name__}, which cannot be imported")
                return name
        return self._settings(value, where, depth)
