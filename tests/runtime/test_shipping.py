"""A pair on another machine: without a compiler, in many processes, and for a long time."""

import ctypes
import gc
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import assert_matches, edit, write
from stitch_runtime import build
from stitch_runtime.build import toolchain
from stitch_runtime.errors import MissingToolError
from stitch_runtime.generated import target_of
from stitch_runtime.importing import import_file
from stitch_runtime.record import read_record, source_hash
from stitch_server.cli import invoke

SERVER = """
import multiprocessing, sys, torch
from stitch_runtime.build import toolchain

if sys.argv[1] == "bare":
    toolchain.toolkit_folders = list


def serve(together):
    together.wait()
    import model_cuda

    whole, x, wanted = torch.load("saved.pt", weights_only=False)
    assert type(whole[0]) is model_cuda.Model
    with torch.no_grad():
        torch.testing.assert_close(whole(x), wanted, rtol=1e-4, atol=1e-4)


together = multiprocessing.Barrier(4)
forks = multiprocessing.get_context("fork")
processes = [forks.Process(target=serve, args=[together]) for _ in range(4)]
[process.start() for process in processes]
[process.join() for process in processes]
sys.exit(any(process.exitcode for process in processes))
"""


@pytest.fixture
def modules(moved, device, strict, monkeypatch):
    """The original and its drop-in, each inside a larger model. The drop-in's is pickled too."""
    for name in ("model", "model_cuda"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    monkeypatch.syspath_prepend(moved.parent)
    kinds = (import_file(moved).Model, import_file(moved.with_name("model_cuda.py")).Model)
    original, whole = (nn.Sequential(kind(), nn.Linear(64, 3)).to(device).eval() for kind in kinds)
    whole.load_state_dict(original.state_dict())
    x = torch.randn(5, 16, device=device)
    assert_matches(whole(x), original(x))
    torch.save((whole, x, original(x)), moved.with_name("saved.pt"))
    return original, whole, x


def serve(folder, machine, **environment):
    command = [sys.executable, "-c", SERVER, machine]
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True)


def built_ahead(capsys, pair, *arches):
    assert invoke(["build", str(pair), *(f"--arch={arch}" for arch in arches), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["files"]


def test_a_pair_holds_no_absolute_path(small_project):
    for path in filter(os.path.isfile, small_project.rglob("*")):
        assert not re.search(r"""[\s"'(<]/[\w.-]+/""", path.read_text()), path


def test_many_processes_build_import_and_unpickle_it_at_once(modules, moved):
    edit(moved.with_name("model_cuda.cu"), "// ", f"// {os.urandom(8).hex()} ")  # so none is cached
    serve(moved.parent, "with compilers")


def test_it_runs_where_there_is_no_compiler_and_no_cache(modules, moved, tmp_path, capsys, device):
    built_ahead(capsys, moved.with_name("model_cuda.py"), target_of(modules[2].device))
    there = shutil.move(moved.parent, tmp_path / "elsewhere")
    for path in [*there.glob("model*.py"), *there.rglob("*.cu*")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    serve(there, "bare", PATH="", CXX="", STITCH_CACHE_DIR=str(tmp_path / "empty"))
    assert not (tmp_path / "empty" / "builds").exists()


def test_an_edit_outdates_what_was_built_ahead(tmp_path, capsys, monkeypatch):
    header = write(tmp_path / "value.cuh", "#define VALUE 1\n")
    text = (
        '#include "value.cuh"\nextern "C" [[gnu::visibility("default")]] int f() { return VALUE; }'
    )
    source = write(tmp_path / "a[1].cu", text)
    first = built_ahead(capsys, source, "host")["host"]
    assert str(build.build(source, "host")) == first
    edit(header, "1", "2")
    assert ctypes.CDLL(build.build(source, "host")).f() == 2
    with monkeypatch.context() as bare:
        bare.setenv("PATH", "")
        bare.delenv("CXX", raising=False)
        bare.setattr(toolchain, "find_host_compiler", toolchain.find_host_compiler.__wrapped__)
        with pytest.raises(MissingToolError, match=r"stitch build 'a\[1\].cu' --arch host"):
            build.build(source, "host")
    second = built_ahead(capsys, source, "host")["host"]
    assert [*map(str, tmp_path.glob("*.so"))] == [second] != [first]


def test_a_library_for_a_card_holds_no_path_and_needs_no_nvcc(tmp_path, capsys, monkeypatch):
    text = "#include <cublasLt.h>\n__global__ void twice(float* x) { *x *= 2; }\n"
    source = write(tmp_path / "a.cu", text + "size_t version() { return cublasLtGetVersion(); }")
    library = built_ahead(capsys, source, "sm_80")["sm_80"]
    data, cublas = Path(library).read_bytes(), toolchain.find_cublas().binary
    assert cublas.name.encode() in data
    assert bytes(tmp_path) not in data and bytes(cublas.parent) not in data

    monkeypatch.setattr(toolchain, "toolkit_folders", list)
    monkeypatch.setattr(toolchain, "find_nvcc", toolchain.find_nvcc.__wrapped__)
    assert str(build.build(source, "sm_80")) == library
    with pytest.raises(MissingToolError, match="--arch sm_90"):
        build.build(source, "sm_90")
    monkeypatch.setattr(toolchain, "torch_cuda", lambda: (99, 0))
    with pytest.raises(MissingToolError, match="for another machine"):
        build.build(source, "sm_80")


@pytest.mark.parametrize(
    ("file", "arch", "status", "code"),
    [
        ("model.py", "host", 2, "no-pair"),
        ("model_cuda.py", "sm_90 -run", 2, "usage"),
        ("broken.cu", "sm_11", 2, "usage"),
        ("broken.cu", "host", 1, "build-error"),
    ],
)
def test_what_cannot_be_built_ahead(moved, capsys, file, arch, status, code):
    write(moved.with_name("broken.cu"), "int f() { return missing; }")
    assert invoke(["build", str(moved.with_name(file)), "--arch", arch, "--json"]) == status
    assert json.loads(capsys.readouterr().out)["findings"][0]["code"] == code
    assert not [*moved.parent.glob("*.so")]


def test_code_from_outside_the_project_may_lie_elsewhere_on_another_machine(moved, tmp_path):
    layers = write(tmp_path / "installed" / "shared_layers.py", "GAIN = 2\n")
    record = read_record(moved.with_name("model_cuda.py"))
    record.sources["../../checkouts/shared_layers.py"] = source_hash(layers)
    assert record.changed_sources(moved.parent)
    import_file(layers)
    assert not record.changed_sources(moved.parent)
    edit(layers, "2", "3")
    assert record.changed_sources(moved.parent)


class _Heap(ctypes.Structure):
    """glibc's mallinfo2. Its fields 4 and 7 are the mapped bytes and the others in use."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


def holdings(device):
    """Python's objects, the C heap's bytes, the card's bytes, open files and mappings."""
    gc.collect()
    describe = ctypes.CDLL(None).mallinfo2
    describe.restype = _Heap
    on_card = torch.cuda.memory_allocated() if device == "cuda" else 0
    with open("/proc/self/maps") as maps:
        handles = len(os.listdir("/proc/self/fd")) + len(maps.readlines())
    return sys.getallocatedblocks(), sum(describe().fields[4:8:3]), on_card, handles


def test_ten_thousand_calls_leak_nothing(modules, device, monkeypatch):
    monkeypatch.delenv("STITCH_POISON")
    drop_in, x = modules[1][0], modules[2]

    def call(times):
        for n in range(times):
            drop_in(x[: 1 + n // 50 % 2])
            if n % 100 == 0:  # which has the weights prepared again
                drop_in.fc.bias.neg_()

    call(500)
    before = holdings(device)
    call(10_000)
    objects, heap, on_card, handles = (b - a for a, b in zip(before, holdings(device), strict=True))
    # The least that one call can leak is an object, or 32 bytes.
    assert objects < 1000 and heap < 100_000 and on_card <= 0 and handles < 20
