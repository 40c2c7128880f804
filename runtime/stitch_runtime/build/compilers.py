"""The commands that compile and link CUDA source: nvcc's for a GPU, and g++'s for the host."""

import os
import re
import shlex
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Protocol

from stitch_runtime import cache
from stitch_runtime.build import toolchain
from stitch_runtime.build.hostify import hostify
from stitch_runtime.build.running import SHELL_CHARACTERS, run, run_nvcc
from stitch_runtime.errors import BuildError, StitchError

HOST = "host"
"""The target that runs kernels on the CPU. Every other target is a GPU's, such as `sm_90`."""

SHIM = Path(__file__).with_name("shim")
_NO_BESSEL = "-D_GLIBCXX_BITS_SPECFUN_H"
"""Leaves out <cmath>'s special functions, which no kernel can call, and a tenth of nvcc's time."""


class Compiler(Protocol):
    identity: list[str]
    """All that decides its output, besides the sources."""

    def prepare(self) -> None:
        """Before `compile`, which may run within `cache.fetch` and so cannot call it."""

    def compile(self, source: Path, out: Path) -> None: ...
    def link(self, objects: list[Path], out: Path) -> None: ...


class Nvcc:
    def __init__(self, arch: str, included: Collection[bytes], portable: bool) -> None:
        """What is `portable` holds no path of this machine's: none to sources or libraries."""
        nvcc = toolchain.find_nvcc(arch)
        self._base = [*nvcc.command, toolchain.arch_flag(arch)]
        self._compile = ["-std=c++17", "-O1", "-diag-suppress=177,550"]
        self._compile += ["-Xcompiler", "-fPIC,-fvisibility=hidden"]
        self._compile += [] if portable else ["-lineinfo"]
        self._link = ["--no-device-link", f"-L{nvcc.path.parent.parent / 'lib'}"]
        # The cuBLAS wheel shares its folder with runtime headers, and nvcc's own must win.
        for header, find, search in (
            (b"cublasLt.h", toolchain.find_cublas, "-Xcompiler=-idirafter"),
            (b"cudnn.h", toolchain.find_cudnn, "-I"),
        ):
            if header in included:
                library = find()
                folder = library.binary.parent
                self._compile.append(f"{search}{library.include}")
                self._link += [f"-L{folder}", f"-l:{library.binary.name}"]
                self._link.append(f"-Xlinker=-rpath{'-link' * portable}={folder}")
        programs = [str(nvcc.path), toolchain.arch_flag(arch), "-ccbin", str(nvcc.host.path)]
        self.identity = [nvcc.version, nvcc.host.version, *programs, *self._compile, *self._link]
        # nvcc reads these itself. Profiling adds -lineinfo, which changes no code.
        added = (os.environ.get(f"NVCC_{end}_FLAGS", "").split() for end in ("PREPEND", "APPEND"))
        self.identity += [flag for flags in added for flag in flags if flag != "-lineinfo"]

    def prepare(self) -> None:
        pass

    def compile(self, source: Path, out: Path) -> None:
        self._translate(source, "-c", out)

    @staticmethod
    def has_separable_kernels(compiled: Path) -> bool:
        """Whether the object's host code asks its GPU code for nothing but kernels of fixed names.

        The names of variables and of anonymous namespaces can hold a hash of the file.
        """
        found = re.search(rb"__cudaRegister(Managed)?Var|_GLOBAL__N_", compiled.read_bytes())
        return not found and shutil.which("objcopy") is not None

    def compile_kernels(self, source: Path, host_code: Path, out: Path) -> None:
        """As `compile`, given the object of a text that differs only in its kernels' bodies."""
        self._translate(source, "-fatbin", kernels := out.with_suffix(".fatbin"), _NO_BESSEL)
        section = f"--update-section=.nv_fatbin={kernels}"
        run(["objcopy", section, str(host_code)], f"compile {source.name}", out, naming=())

    def _translate(self, source: Path, phase: str, out: Path, *more: str) -> None:
        given, flags = source, [*self._compile, *more]
        # An #include reaches no shell, and is not cut at commas.
        if SHELL_CHARACTERS.search(name := str(source)) or "," in name:
            if "\n" in name or {'"', ">"} <= set(name):
                raise StitchError(f"nvcc cannot read {name!r}. Rename it or its folder.")
            quoted = f"<{name}>" if '"' in name else f'"{name}"'
            (given := out.with_suffix(".cu")).write_bytes(os.fsencode(f"#include {quoted}\n"))
        if '"' in name:  # it would end the file's name in the PTX
            flags = [flag for flag in flags if flag != "-lineinfo"]
        run_nvcc([*self._base, *flags, phase, str(given)], f"compile {source.name}", out)

    def link(self, objects: list[Path], out: Path) -> None:
        command = [*self._base, "-shared", "-Xlinker=--no-undefined", *map(str, objects)]
        run_nvcc([*command, *self._link], "link", out)


class Host:
    _FLAGS = (
        *("-std=c++17", "-O2", "-w", "-fPIC", "-fvisibility=hidden"),
        *("-fno-strict-aliasing", "-fno-math-errno", "-fcf-protection=none"),
        # A misaligned vector access faults on a GPU, so it must here too.
        *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    )
    _SHIM = ("-DSTITCH_HOST", f"-I{SHIM}")
    _HEADERS: ClassVar[dict[tuple[Path, str], Path]] = {}
    """Precompiled, by cache and key. Each has 30 MB, so its checksum is taken once."""

    def __init__(self) -> None:
        compiler = toolchain.find_host_compiler()
        chosen = shlex.split(os.environ.get("STITCH_HOST_FLAGS", ""))
        self._base = [str(compiler.path), *self._FLAGS, *chosen]
        shim = [*sorted(SHIM.iterdir()), Path(__file__).with_name("hostify.py")]
        self.identity = [compiler.version, *self._base, cache.digest(*map(Path.read_bytes, shim))]
        self._precompiled: Path | None = None
        self._can_precompile = "clang" not in compiler.version

    def prepare(self) -> None:
        if self._can_precompile:
            with suppress(BuildError):
                place = (cache.root(), key := cache.digest(*self.identity))
                if place not in self._HEADERS:
                    self._HEADERS[place] = cache.fetch(key, ".gch", self._precompile)
                self._precompiled = self._HEADERS[place]

    def _precompile(self, out: Path) -> None:
        """Reading the standard headers behind the shim is a third of a small program's build."""
        header = str(SHIM / "cuda_runtime.h")
        run([*self._base, *self._SHIM, "-x", "c++-header", header], "compile the shim", out)

    def compile(self, source: Path, out: Path) -> None:
        if self._precompiled:
            with suppress(BuildError):  # the plain way then says what is wrong, if anything is
                header = str(self._precompiled.with_suffix(""))
                return self._compile(source, out, "-fpch-preprocess", "-include", header)
        return self._compile(source, out, "-include", "cuda_runtime.h")

    def _compile(self, source: Path, out: Path, *first: str) -> None:
        expanded = out.with_suffix(".ii")
        doing = f"compile {source.name} for the host"
        run([*self._base, *self._SHIM, *first, "-E", "-x", "c++", str(source)], doing, expanded)
        expanded.write_text(hostify(expanded.read_text("latin-1")), "latin-1")
        run([*self._base, "-c", str(expanded)], doing, out)

    def link(self, objects: list[Path], out: Path) -> None:
        run([*self._base, "-shared", "-Wl,--no-undefined", *map(str, objects)], "link", out)


def compiler_for(target: str, included: Collection[bytes], portable: bool = False) -> Compiler:
    """`included` has the names of all the headers that the sources ask for."""
    return Host() if target == HOST else Nvcc(target, included, portable)
