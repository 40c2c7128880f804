"""Finds the files that a job needs, by reading its code and never running it."""

import ast
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from stitch_agents.jobs import DeclaredPair, Job
from stitch_agents.jobs.files import project_files
from stitch_runtime.build.sources import included_by

CUDA_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".cpp", ".cc")
_ARTIFACTS = (".o", ".so", ".a", ".d", ".bak", "build.ninja", "CMakeCache.txt")
LARGE = 1 << 20
"""Bytes beyond which a file is taken for data."""


def _packages(path: Path) -> list[Path]:
    """The folders of the packages that hold this file, innermost first."""
    found = []
    for folder in path.parents:
        if not (folder / "__init__.py").is_file():
            break
        found.append(folder)
    return found


def _modules(root: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        root /= part
        yield from (root.with_suffix(".py"), root / "__init__.py")


def _named_by_python(path: Path, roots: list[Path]) -> Iterator[Path]:
    packages = _packages(path)
    yield from (folder / "__init__.py" for folder in packages)
    roots = [path.parent, *(folder.parent for folder in packages[-1:]), *roots]
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (f for root in roots for n in names for f in _modules(root, n.name))
            case ast.ImportFrom(module, names, level):
                for root in path.parents[level - 1 : level] if level else roots:
                    yield from (
                        f for n in names for f in _modules(root, f"{module or ''}.{n.name}")
                    )
            case ast.Constant(str(text)) if Path(text).suffix and not Path(text).is_absolute():
                yield from (root / text for root in roots)


def _named_by_cuda(path: Path) -> Iterator[Path]:
    yield (real := path.resolve())
    yield from included_by(real, real.read_bytes())
    if path.suffix == ".cuh":
        yield path.with_suffix(".cu")


def closure(
    files: Iterable[Path], roots: Iterable[Path] = (), without: Container[Path] = ()
) -> set[Path]:
    """These files, and what they import, include, or name by a relative path in a string.

    Imports and names are looked for beside each file, above its package, and in `roots`.
    """
    found: set[Path] = set()
    waiting, roots = list(files), list(roots)
    while waiting:
        path = Path(os.path.normpath(waiting.pop()))
        if path in found or path in without or not os.path.isfile(path):
            continue
        found.add(path)
        with suppress(OSError, SyntaxError, ValueError):  # the job itself reports a broken file
            if path.suffix == ".py":
                waiting += (
                    p for p in _named_by_python(path, roots) if "site-packages" not in p.parts
                )
            elif path.suffix in CUDA_SUFFIXES:
                waiting += _named_by_cuda(path)
    return found


def project_of(pair: DeclaredPair) -> set[Path]:
    """What its build command may read: the whole project, but for artifacts and large files."""

    def is_source(name: str) -> bool:
        return not (name.startswith(".") or name.endswith(_ARTIFACTS))

    found = project_files(Path(pair.file).parent, is_source) if pair.build else ()
    small = (path for path in found if path.is_file() and path.stat().st_size <= LARGE)
    sides = (side.path for side in (pair.reference, pair.candidate, pair.inputs) if side)
    named = closure([*sides, *map(Path, pair.sources)], [Path(pair.file).parent])
    return {Path(pair.file), *small, *named}


def files_of(job: Job) -> set[Path]:
    source = job.target.path
    given = [target.path for target in (job.target, job.candidate, job.settings.inputs) if target]
    rival = job.rival
    given += [rival.target.path] if rival else []
    if job.candidate is None:
        folder = Path(job.out or source.parent)
        given += (f for f in folder.glob("*_cuda.*") if f.name.startswith(f"{source.stem}_"))
    return closure(given, [Path(job.folder), source.parent]).union(
        *map(project_of, job.settings.pairs), files_of(rival.job) if rival and rival.job else ()
    )
