"""A call leaves the thread's CUDA context as it was, and makes none on another GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch

from helpers import write
from stitch_runtime import build, support
from stitch_runtime.generated import target_of

PROGRAM = """
#include "{headers}/arch/driver.cuh"

void stitch::fail(const char*, const char*, const char*) {{ __builtin_trap(); }}

#define EXPORT extern "C" [[gnu::visibility("default")]]
EXPORT int device_within_guard(int device) {{
  static CUcontext own;
  const stitch::DeviceGuard guard(device, own);
  return cudaGetDevice(&device), device;
}}
EXPORT int choose(int device) {{ return cudaSetDevice(device); }}
EXPORT CUcontext current() {{
  CUcontext context;
  return STITCH_DRIVER(cuCtxGetCurrent)(&context), context;
}}
#ifdef STITCH_HOST
EXPORT int has_context(int device) {{ return stitch_host::contexts[device].is_made; }}
#endif
"""


def test_the_context_is_restored_and_no_other_is_made(tmp_path, device):
    source = write(tmp_path / "guard.cu", PROGRAM.format(headers=support.SOURCE))
    library = ctypes.CDLL(build.build(source, target_of(torch.device(device))))
    library.current.restype = ctypes.c_void_p
    last = 1 if device == "cpu" else torch.cuda.device_count() - 1

    def in_a_new_thread():
        for _ in range(2):
            assert (library.device_within_guard(last), library.current()) == (last, None)
        assert device == "cuda" or (library.has_context(0), library.has_context(1)) == (0, 1)
        library.choose(0)
        own = library.current()
        assert own and (library.device_within_guard(last), library.current()) == (last, own)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(in_a_new_thread).result()
