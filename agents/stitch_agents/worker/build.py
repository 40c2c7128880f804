"""The "build" job: compiles a generated module or a one `.cu` file, and runs none of it."""

import json
import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from stitch_agents.declared.job import build_pair, pair_of
from stitch_agents.jobs import Finding, JobError, Result, Status
from stitch_agents.models.context import Context
from stitch_agents.verifier.compiler_output import compiler_findings, spill_findings
from stitch_agents.verifier.generated import GeneratedModule
from stitch_runtime.build import read_sources, toolchain
from stitch_runtime.build.running import check_nvcc_arguments
from stitch_runtime.errors import MissingToolError, StitchError
from stitch_runtime.generated import target_of

_SAFE_FLAG = re.compile(
    r"-[DU]\w+(=[\w.+-]*)?|--?std=c\+\+\d\d|--?maxrregcount=\d+|--?use_fast_math"
    r"|--?(expt-relaxed-constexpr|(expt-)?extended-lambda)|--?arch=sm_\d+[af]?|-rdc=true"
)


def _recorded_flags(source: Path) -> list[str]:
    """From the nearest compile_commands.json, and only those that cannot run a program."""
    lists = (f / sub / "compile_commands.json" for f in source.parents for sub in ("", "build"))
    for path in filter(Path.is_file, lists):
        with suppress(OSError, ValueError, KeyError, TypeError):
            for entry in json.loads(path.read_bytes()):
                if Path(entry["directory"], entry["file"]).resolve() == source:
                    words = entry.get("arguments") or shlex.split(entry["command"])
                    joined = re.sub(r"\0-(I|isystem)[\0=]?", "\0-I", "\0".join(words))
                    return [
                        f"-I{Path(entry['directory'], word[2:])}" if word[:2] == "-I" else word
                        for word in joined.split("\0")
                        if word[:2] == "-I" or _SAFE_FLAG.fullmatch(word)
                    ]
    return []


def _include_flags(source: Path, root: Path) -> list[str]:
    """Where a project's headers usually are, and then those of torch, Python and NVIDIA."""
    own = [f / sub for f in source.parents if f.is_relative_to(root) for sub in ("", "include")]
    torchs = Path(torch.__file__).with_name("include")
    others = [torchs, torchs / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]
    for find in (toolchain.find_cublas, toolchain.find_cudnn):
        with suppress(MissingToolError):
            others.append(find().include)
    return [f"-I{folder}" for folder in own] + [f"-Xcompiler=-idirafter{f}" for f in others]


def _compile(context: Context, source: Path) -> list[Finding]:
    context.report(f"Compiling {source.name}", user_code=True)
    texts, flags = read_sources(source), _recorded_flags(source)
    given = {flag.lstrip("-").partition("=")[0] for flag in flags}
    arch = target_of(context.device) if context.on_gpu else toolchain.DEFAULT_ARCH
    usual = {"arch": toolchain.arch_flag(arch), "std": "-std=c++17"}
    flags += [flag for name, flag in usual.items() if name not in given]
    flags += ["--expt-relaxed-constexpr", "--extended-lambda", "-DTORCH_EXTENSION_NAME=extension"]
    flags += [*_include_flags(source, Path(context.job.folder)), "-Xptxas=-v", "-c", str(source)]
    check_nvcc_arguments(flags)
    nvcc = toolchain.find_nvcc(arch)
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch:
        done = subprocess.run(
            [*nvcc.command, *flags, "-o", f"{scratch}/out.o"],
            cwd=scratch,
            env={**os.environ, "LC_ALL": "C"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    log = done.stdout + done.stderr
    if done.returncode == 0:
        return spill_findings(log, texts)
    whole = Finding("build-error", "error", log.strip()[-2000:], str(source), 1)
    first, *_ = found = compiler_findings(log, source) or [whole]
    if "No such file or directory" in first.message:
        message = f"{first.message}. If it is elsewhere, a compile_commands.json can say where."
        raise JobError.of(Status.UNDECIDED, "missing-header", message, first.file, first.line)
    raise JobError(Status.WRONG, *found)


def build(context: Context) -> Result:
    job, declared = context.job, pair_of(context.job)
    findings: list[Finding] = []
    try:
        if job.target.path.suffix == ".cu":
            findings += _compile(context, job.target.path.resolve())
        elif declared and declared.build:
            build_pair(context, declared)
        elif declared:
            for source in (Path(file) for file in declared.sources if file.endswith(".cu")):
                findings += _compile(context, source)
        elif job.candidate and (generated := GeneratedModule.at(job.candidate.path)):
            findings += generated.build(context)
        else:
            message = "There is no generated module."
            raise JobError.of(Status.BAD_INPUT, "no-pair", message, job.target.file)
    except StitchError as error:
        code = "missing-tool" if isinstance(error, MissingToolError) else "not-built"
        raise JobError.of(Status.UNDECIDED, code, str(error), job.target.file) from error
    return Result(Status.CORRECT).noting(*findings)
