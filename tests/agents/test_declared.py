"""Hand-written pairs, with real builds of a small C++ extension."""

import os
import shutil

import pytest

from helpers import codes, edit, job, line_with, write
from stitch_agents.jobs import JobError, Target
from stitch_agents.jobs.settings import read_settings

SETUP = """
from setuptools import Extension, setup

setup(name="scale", py_modules=[], ext_modules=[Extension("_scale", ["csrc/scale.cpp"])])
"""
CANDIDATE = """
import ctypes
from pathlib import Path

import torch

library = ctypes.CDLL(str(next(Path(__file__).parent.glob("_scale*.so"))))


def scale(x, shift=0.0):
    given = x.cpu().contiguous()
    out = torch.empty_like(given)
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (given, out))
    library.scale(*pointers, ctypes.c_long(x.numel()), ctypes.c_float(shift))
    return out.to(x.device)
"""
SOURCE = """
#include "factor.h"
extern "C" void scale(const float* x, float* out, long count, float shift) {
  for (long i = 0; i < count; ++i) out[i] = x[i] * FACTOR + shift;
}
"""
REFERENCE = """
import torch


def scale(x, shift=0.0):
    return x * 2 + shift


def example():
    return (torch.randn(4, 8),), {"shift": 0.5}
"""
DECLARATION = """
[[tool.stitch.pairs]]
reference = "ops.py:scale"
candidate = "fast.py:scale"
inputs = "ops.py:example"
sources = ["csrc/*"]
build = "python setup.py -q build_ext --inplace"
"""


@pytest.fixture
def project(tmp_path):
    files = {"setup.py": SETUP, "fast.py": CANDIDATE, "ops.py": REFERENCE}
    files |= {"csrc/scale.cpp": SOURCE, "csrc/factor.h": "#define FACTOR 2\n"}
    for name, text in (files | {"pyproject.toml": DECLARATION}).items():
        write(tmp_path / name, text)
    return tmp_path


def verify(pool, project):
    target = f"{project}/ops.py:scale"
    return job(pool, "verify", target, settings=read_settings(Target.parse(target)))


def test_two_functions_are_rebuilt_even_for_a_header_that_setup_py_misses(pool, project):
    assert verify(pool, project).correct is True
    (binary,) = project.glob("_scale*.so")
    built = binary.stat().st_mtime_ns
    assert verify(pool, project).correct is True and binary.stat().st_mtime_ns == built

    edit(project / "csrc/factor.h", "2", "3")
    wrong = verify(pool, project).findings[0]
    place = str(project / "fast.py"), line_with(project / "fast.py", "def scale")
    assert (wrong.code, wrong.file, wrong.line) == ("wrong-result", *place)

    edit(project / "csrc/scale.cpp", "+ shift", "+ shif")
    error = verify(pool, project).findings[0]
    assert (error.code, error.file, error.line) == ("build-error", f"{project}/csrc/scale.cpp", 3)


@pytest.mark.parametrize("build", ['build = "python setup.py -q build_ext"', 'build = "true"', ""])
def test_an_old_binary_never_passes(pool, project, build):
    compiler = shutil.which("g++")
    os.system(f"{compiler} -shared -fPIC -o {project}/_scale.so {project}/csrc/scale.cpp")
    edit(project / "pyproject.toml", DECLARATION.strip().splitlines()[-1], build)
    edit(project / "csrc/scale.cpp", "+ shift", "- shift")
    stamp = (project / "_scale.so").stat().st_mtime_ns
    result = verify(pool, project)
    assert result.correct is None and codes(result)[0] == "stale-binary"
    assert "_scale.so" in result.findings[0].message
    assert (project / "_scale.so").stat().st_mtime_ns == stamp


@pytest.mark.parametrize(
    ("old", "new", "words", "line"),
    [
        ("sources", "source", "Did you mean 'sources'", 5),
        ("csrc/*", "src/*", "No file matches", 5),
        ("fast.py:scale", "fast.py", "FILE:NAME", 3),
        ("fast.py:scale", "gone.py:scale", "does not exist", 3),
        ('sources = ["csrc/*"]', "", "needs sources", 6),
        ("[[tool.stitch.pairs]]", "[tool.stitch.pairs]", "For one of tables, write", 1),
    ],
)
def test_a_bad_declaration_is_named_on_its_line(project, old, new, words, line):
    edit(project / "pyproject.toml", old, new)
    with pytest.raises(JobError, match=words) as refusal:
        read_settings(Target(str(project / "ops.py"), "scale"))
    assert refusal.value.findings[0].line == line
