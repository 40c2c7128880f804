"""Libraries that were built ahead of time, and lie beside their `.cu` file.

A name such as `model_cuda.sm_90-cu13-x86_64.0123456789abcdef.so` says all that one is good for: the
GPU, the major CUDA version, the processor and the sources' hash. This is a stored format.
"""

import glob
import platform
import shlex
import struct
from collections.abc import Sequence
from pathlib import Path

from stitch_runtime import cache
from stitch_runtime.build import toolchain
from stitch_runtime.build.compilers import HOST
from stitch_runtime.support import write_atomically

_ELF = struct.Struct("<4s36xQ10xHH")


def _tag(target: str, cuda: str) -> str:
    return "-".join([target, *([] if target == HOST else [f"cu{cuda}"]), platform.machine()])


def _hash(texts: Sequence[bytes]) -> str:
    """The same after a checkout that changes line endings."""
    plain = (text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") for text in texts)
    return cache.digest(*plain)[:16]


def _beside(source: Path, tag: str = "*-*", version: str = "[0-9a-f]" * 16) -> list[Path]:
    return sorted(source.parent.glob(f"{glob.escape(source.stem)}.{tag}.{version}.so"))


def _is_whole(library: Path) -> bool:
    """Not a copy that was cut short, nor a Git LFS pointer. ELF's section table comes last."""
    with library.open("rb") as file:
        header = file.read(_ELF.size).ljust(_ELF.size)
    magic, table, entry_bytes, entries = _ELF.unpack(header)
    return bool(magic == b"\x7fELF" and table + entry_bytes * entries <= library.stat().st_size)


def find(source: Path, target: str, texts: Sequence[bytes]) -> Path | None:
    """The library for this machine that was built from exactly these texts."""
    cuda = toolchain.torch_cuda()
    tag = _tag(target, str(cuda[0]) if cuda else "*")
    return next(filter(_is_whole, _beside(source, tag, _hash(texts))), None)


def keep(source: Path, target: str, texts: Sequence[bytes], library: Path) -> Path:
    """It replaces those that were built for the same machine from earlier texts."""
    tag = _tag(target, "" if target == HOST else str(toolchain.cuda_major()))
    path = source.with_name(f"{source.stem}.{tag}.{_hash(texts)}.so")
    write_atomically({path: library.read_bytes()})
    for older in set(_beside(source, tag)) - {path}:
        older.unlink(missing_ok=True)
    return path


def why_none_fits(source: Path, target: str) -> str | None:
    """None if nothing was built ahead."""
    if not (names := [path.name for path in _beside(source)]):
        return None
    command = shlex.join(["stitch", "build", source.name, "--arch", target])
    return (
        f"What was built ahead ({', '.join(names)}) is damaged, or for another machine or an "
        f"earlier {source.name}. Where there is a compiler, run: {command}\n"
    )
