"""Reads `[tool.stitch]` from the nearest pyproject.toml above a target that has one."""

import difflib
import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from stitch_agents.jobs import DeclaredPair, Finding, JobError, Settings, Status, Target
from stitch_agents.jobs.tables import SettingError, Table, check, read_toml
from stitch_agents.jobs.workers.environment import is_secret

INPUTS_PREFIX = "get_inputs_for_"
"""Followed by a class's name, it names that class's inputs function in its own file."""
_Amount = Annotated[float, Field(gt=0, lt=1e6)]


@dataclass(frozen=True)
class _PairTable(Table):
    reference: str
    candidate: str
    inputs: str | None = None
    sources: tuple[str, ...] = ()
    build: str | None = None


@dataclass(frozen=True)
class _StitchTable(Table):
    inputs: object = None
    """One "FILE:FUNCTION", or a table of those by target."""
    timeout: _Amount = Settings.timeout
    memory_limit_gb: _Amount | None = None
    environment: tuple[str, ...] = ()
    dynamic: tuple[str, ...] = ()
    pairs: tuple[_PairTable, ...] = ()


_KEYS = [field.name.replace("_", "-") for field in fields(_StitchTable)]


def _line(path: Path, key: str) -> int:
    lines = path.read_text("utf-8-sig", "replace").split("\n")
    code = ["" if line.lstrip().startswith("#") else line for line in lines]
    start = next((n for n, line in enumerate(code) if "tool.stitch" in line), 0)
    return next((n for n in [*range(start, len(code)), *range(start)] if key in code[n]), start) + 1


def _invalid(path: Path, key: str, message: str) -> JobError:
    return JobError.of(Status.BAD_INPUT, "bad-setting", message, path, _line(path, key))


def _table(path: Path) -> _StitchTable | None:
    tools = read_toml(path, "bad-setting").get("tool")
    if not isinstance(tools, dict):
        return None
    for name in tools.keys() - {"stitch"}:
        is_near = difflib.get_close_matches(name.lower(), ["stitch", "stitch-ls"], cutoff=0.8)
        if is_near and isinstance(tools[name], dict) and tools[name].keys() & _KEYS:
            raise _invalid(path, name, f"Stitch reads no [tool.{name}]. Did you mean 'stitch'?")
    try:
        return check(_StitchTable, tools["stitch"], "tool.stitch") if "stitch" in tools else None
    except SettingError as error:
        raise _invalid(path, error.key, str(error)) from None


def _inputs(path: Path, given: object, target: Target) -> Target | None:
    if isinstance(given, dict):
        name = Path(os.path.relpath(target.path, path.parent)).as_posix()
        given = {os.path.normpath(key.replace("\\", "/")): value for key, value in given.items()}
        of_file = [value for key, value in given.items() if key.rpartition(":")[0] == name]
        gone = [key for key in given if not (path.parent / key.partition(":")[0]).exists()]
        for key in () if of_file or name in given else gone:
            if difflib.get_close_matches(key.partition(":")[0], [name], cutoff=0.8):
                raise _invalid(path, key, f"No file is named in {key!r}. Did you mean {name!r}?")
        only = of_file[0] if len(of_file) == 1 and target.name is None else None
        given = given.get(f"{name}:{target.name}", given.get(name, only))
    if given is None:
        return None
    try:
        if isinstance(given, str) and (function := Target.parse(given, path.parent)).name:
            return function
    except JobError as error:
        raise _invalid(path, str(given), str(error)) from error
    raise _invalid(path, "inputs", 'inputs must be "FILE:FUNCTION", or a table of those by target.')


def _named(path: Path, key: str, text: str) -> Target:
    try:
        if (target := Target.parse(text, path.parent)).name:
            return target
    except JobError as error:
        raise _invalid(path, text, str(error)) from error
    raise _invalid(path, text, f'{key} must be "FILE:NAME", not {text!r}.')


def _sources(path: Path, patterns: Iterable[str]) -> list[str]:
    found: list[Path] = []
    for pattern in patterns:
        names = glob.glob(pattern, root_dir=path.parent, recursive=True)
        if not (files := [file for name in names if (file := path.parent / name).is_file()]):
            raise _invalid(path, pattern, f"No file matches {pattern!r}.")
        found += files
    return sorted({str(file.resolve()) for file in found})


def _pair(path: Path, entry: _PairTable) -> DeclaredPair:
    sources, build = _sources(path, entry.sources), entry.build
    if build is not None and not (build.strip() and sources):
        raise _invalid(path, "build =", "build must be a shell command, and needs sources too.")
    return DeclaredPair(
        _named(path, "reference", entry.reference),
        _named(path, "candidate", entry.candidate),
        str(path),
        _line(path, entry.candidate),
        _named(path, "inputs", entry.inputs) if entry.inputs is not None else None,
        sources,
        build,
    )


def _is_reference(path: Path, text: str, target: Target) -> bool:
    file, _, name = text.rpartition(":") if ":" in text else (text, "", target.name)
    return (path.parent / file).resolve() == target.path.resolve() and target.name in (name, None)


def declared_pairs(path: Path) -> tuple[list[DeclaredPair], list[Finding]]:
    """The pairs that this pyproject.toml names, and what is wrong with any others."""
    pairs, problems = [], list[Finding]()
    try:
        entries = (_table(path) or _StitchTable()).pairs
    except JobError as error:
        return [], [*error.findings]
    for entry in entries:
        try:
            pairs.append(_pair(path, entry))
        except JobError as error:
            problems += error.findings
    return pairs, problems


def _parse(path: Path, table: _StitchTable, target: Target) -> Settings:
    for name in filter(is_secret, table.environment):
        raise _invalid(path, name, f"{name} looks like a secret, and workers never get those.")
    return Settings(
        _inputs(path, table.inputs, target),
        table.timeout,
        table.memory_limit_gb,
        {name: os.environ[name] for name in table.environment if name in os.environ},
        [*table.dynamic],
        [_pair(path, pair) for pair in table.pairs if _is_reference(path, pair.reference, target)],
    )


def recorded_inputs(target: Target) -> Path:
    """Where the inputs function that was recorded from a real run is kept."""
    return target.path.with_name(f"{target.path.stem}_{target.name}_inputs.py")


def _own_inputs(target: Target) -> Target | None:
    name = f"{INPUTS_PREFIX}{target.name}"
    for path in (recorded_inputs(target), target.path):
        with suppress(OSError):
            if re.search(rb"(?m)^def +%b *\(" % re.escape(name).encode(), path.read_bytes()):
                return Target(str(path), name)
    return None


def read_settings(target: Target) -> Settings:
    settings = Settings()
    for folder in target.path.parents:
        path = folder / "pyproject.toml"
        if path.is_file() and (table := _table(path)) is not None:
            settings = _parse(path, table, target)
            break
    return replace(settings, inputs=_own_inputs(target) or settings.inputs)
