import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import edit, write
from stitch_runtime import build, cache
from stitch_runtime.build import compilers, toolchain
from stitch_runtime.errors import BuildError, StitchError


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "é dir" / "inner" / "value.cuh", "#define VALUE 1\n")
    text = '#include "inner/value.cuh"\n'
    text += 'extern "C" __attribute__((visibility("default"))) int value() { return VALUE; }\n'
    return write(tmp_path / "é dir" / "a.cu", text)


def value_of(source):
    return ctypes.CDLL(build.build(source, build.HOST)).value()


def test_the_key_covers_headers_flags_and_toolchain(source, monkeypatch):
    first = build.build(source, build.HOST)
    assert value_of(source) == 1 and build.build(source, build.HOST) == first
    edit(source.parent / "inner" / "value.cuh", "1", "2")
    assert value_of(source) == 2
    built = {build.build(source, target) for target in (build.HOST, "sm_80", "sm_90")}
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "--use_fast_math")
    built.add(build.build(source, "sm_80"))
    newer = toolchain.Compiler(toolchain.find_host_compiler().path, "g++ 99")
    monkeypatch.setattr(toolchain, "find_host_compiler", lambda: newer)
    assert len({first, *built, build.build(source, build.HOST)}) == 6


def test_racing_builds_make_one_file_once():
    made = []

    def make(path):
        made.append(path)
        path.write_text("whole")

    with ThreadPoolExecutor(8) as threads:
        paths = set(threads.map(lambda _: cache.fetch("abc", ".so", make), range(8)))
    assert len(made) == 1 and [path.read_text() for path in paths] == ["whole"]


def test_a_killed_build_blocks_nobody_and_leaves_nothing():
    script = (
        "import sys; from stitch_runtime import cache\n"
        "cache.fetch('abc', '.so', lambda p: (p.write_text('ha'), print(flush=True), input()))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as builder:
        builder.stdout.readline()
        builder.kill()
    assert cache.fetch("abc", ".so", lambda path: path.write_text("whole")).read_text() == "whole"
    assert sorted(os.listdir(cache.folder("builds"))) == ["abc.so", "abc.so.crc"]


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250)
    for age, key in enumerate(("aaa", "bbb")):
        os.utime(cache.fetch(key, ".so", lambda path: path.write_bytes(bytes(100))), (age, age))
    cache.fetch("aaa", ".so", pytest.fail)
    cache.fetch("ccc", ".so", lambda path: path.write_bytes(bytes(100)))
    assert {name[:3] for name in os.listdir(cache.folder("builds"))} == {"aaa", "ccc"}


def test_a_file_saved_during_its_build_is_not_cached_under_the_old_text(source, monkeypatch):
    compile_it = compilers.Host.compile

    def save_first(self, path, out):
        edit(source, "return VALUE", "return VALUE + 1")
        compile_it(self, path, out)

    with monkeypatch.context() as patch:
        patch.setattr(compilers.Host, "compile", save_first)
        with pytest.raises(StitchError, match="changed while it was being built"):
            build.build(source, build.HOST)
    edit(source, "VALUE + 1", "VALUE")
    assert value_of(source) == 1


@pytest.mark.parametrize(("target", "place"), [(build.HOST, "a.cu:2:"), ("sm_80", "a.cu(2)")])
def test_errors_keep_their_lines(source, target, place):
    edit(source, "return VALUE", "return missing")
    with pytest.raises(BuildError) as failure:
        build.build(source, target)
    assert place in failure.value.log
