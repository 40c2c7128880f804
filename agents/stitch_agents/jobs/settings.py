"""Reads `[tool.stitch]` from the nearest pyproject.toml above a target that has one."""

import difflib
import glob
import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from stitch_agents.jobs import DeclaredPair, Finding, JobError, Settings, Status, Target
from stitch_agents.jobs.workers.environment import is_secret

INPUTS_PREFIX = "get_inputs_for_"
"""Followed by a class's name, it names that class's inputs function in its own file."""
_KEYS = [field.name.replace("_", "-") for field in fields(Settings)]
_PAIR_KEYS = ("reference", "candidate", "inputs", "sources", "build")


def _line(path: Path, key: str) -> int:
    lines = path.read_text("utf-8-sig", "replace").split("\n")
    code = ["" if line.lstrip().startswith("#") else line for line in lines]
    start = next((n for n, line in enumerate(code) if "tool.stitch" in line), 0)
    return next((n for n in [*range(start, len(code)), *range(start)] if key in code[n]), start) + 1


def _invalid(path: Path, key: str, message: str) -> JobError:
    return JobError.of(Status.BAD_INPUT, "bad-setting", message, path, _line(path, key))


def _check_keys(path: Path, owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in sorted({*given} - {*known}):
        (nearest,) = difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise _invalid(path, key, f"{owner} has no setting {key!r}. Did you mean {nearest!r}?")


def _table(path: Path) -> Any:
    try:
        tools = tomllib.loads(path.read_text("utf-8-sig")).get("tool")
    except UnicodeDecodeError as error:
        message = f"{path.name} is not UTF-8, as TOML must be. Save it as UTF-8."
        number = error.object.count(b"\n", 0, error.start) + 1
        raise JobError.of(Status.BAD_INPUT, "bad-setting", message, path, number) from error
    except (OSError, ValueError) as error:
        line = re.search(r"at line (\d+)", str(error))
        message = f"{path.name} cannot be read: {error}."
        raise JobError.of(
            Status.BAD_INPUT, "bad-setting", message, path, int(line[1]) if line else 1
        ) from error
    if not isinstance(tools, dict):
        return None
    for name in tools.keys() - {"stitch"}:
        is_near = difflib.get_close_matches(name.lower(), ["stitch", "stitch-ls"], cutoff=0.8)
        if is_near and isinstance(tools[name], dict) and tools[name].keys() & _KEYS:
            raise _invalid(path, name, f"Stitch reads no [tool.{name}]. Did you mean 'stitch'?")
    return tools.get("stitch")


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


def _pair_tables(path: Path, table: object) -> list[dict[str, Any]]:
    entries = table.get("pairs", []) if isinstance(table, dict) else []
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise _invalid(path, "pairs", "Declare each pair in a [[tool.stitch.pairs]] table.")
    for entry in entries:
        _check_keys(path, "[[tool.stitch.pairs]]", entry, _PAIR_KEYS)
        if not all(isinstance(entry.get(key), str) for key in ("reference", "candidate")):
            message = 'Each pair needs a reference and a candidate, as "FILE:NAME".'
            raise _invalid(path, "pairs", message)
    return entries


def _named(path: Path, key: str, text: object) -> Target:
    try:
        if isinstance(text, str) and (target := Target.parse(text, path.parent)).name:
            return target
    except JobError as error:
        raise _invalid(path, str(text), str(error)) from error
    raise _invalid(path, str(text), f'{key} must be "FILE:NAME", not {text!r}.')


def _sources(path: Path, patterns: object) -> list[str]:
    if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        raise _invalid(path, "sources", 'sources must be a list such as ["csrc/*.cu"].')
    found: list[Path] = []
    for pattern in patterns:
        names = glob.glob(pattern, root_dir=path.parent, recursive=True)
        if not (files := [file for name in names if (file := path.parent / name).is_file()]):
            raise _invalid(path, pattern, f"No file matches {pattern!r}.")
        found += files
    return sorted({str(file.resolve()) for file in found})


def _pair(path: Path, entry: dict[str, Any]) -> DeclaredPair:
    sources, build = _sources(path, entry.get("sources", [])), entry.get("build")
    if build is not None and not (isinstance(build, str) and build.strip() and sources):
        raise _invalid(path, "build =", "build must be a shell command, and needs sources too.")
    return DeclaredPair(
        _named(path, "reference", entry["reference"]),
        _named(path, "candidate", entry["candidate"]),
        str(path),
        _line(path, entry["candidate"]),
        _named(path, "inputs", entry["inputs"]) if "inputs" in entry else None,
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
        entries = _pair_tables(path, _table(path))
    except JobError as error:
        return [], [*error.findings]
    for entry in entries:
        try:
            pairs.append(_pair(path, entry))
        except JobError as error:
            problems += error.findings
    return pairs, problems


def _parse(path: Path, table: object, target: Target) -> Settings:
    if not isinstance(table, dict):
        raise _invalid(path, "stitch", "tool.stitch must be a table.")
    _check_keys(path, "[tool.stitch]", table, _KEYS)
    numbers = {key: table[key] for key in ("timeout", "memory-limit-gb") if key in table}
    for key, value in numbers.items():
        if type(value) not in (int, float) or not 0 < value < 1e6:
            raise _invalid(path, key, f"{key} must be a positive number, not {value!r}.")
    names = table.get("environment", [])
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise _invalid(path, "environment", "environment must be a list of variable names.")
    for name in filter(is_secret, names):
        raise _invalid(path, name, f"{name} looks like a secret, and workers never get those.")
    dynamic = table.get("dynamic", [])
    if not (isinstance(dynamic, list) and all(isinstance(axis, str) for axis in dynamic)):
        raise _invalid(path, "dynamic", 'dynamic must be a list such as ["tokens:1"].')
    return Settings(
        dynamic=dynamic,
        pairs=[
            _pair(path, entry)
            for entry in _pair_tables(path, table)
            if _is_reference(path, entry["reference"], target)
        ],
        inputs=_inputs(path, table.get("inputs"), target),
        environment={name: os.environ[name] for name in names if name in os.environ},
        **{key.replace("-", "_"): value for key, value in numbers.items()},
    )


def _own_inputs(target: Target) -> Target | None:
    name = f"{INPUTS_PREFIX}{target.name}"
    with suppress(OSError):
        if re.search(rb"(?m)^def +%b *\(" % re.escape(name).encode(), target.path.read_bytes()):
            return Target(target.file, name)
    return None


def read_settings(target: Target) -> Settings:
    settings = Settings()
    for folder in target.path.parents:
        path = folder / "pyproject.toml"
        if path.is_file() and (table := _table(path)) is not None:
            settings = _parse(path, table, target)
            break
    return replace(settings, inputs=_own_inputs(target) or settings.inputs)
