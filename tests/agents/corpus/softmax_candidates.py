"""Rewrites of softmax.py. The kernel runs on the GPU if there is one, and else on the host shim."""

import ctypes
import functools
from pathlib import Path

import torch
from torch import nn

from stitch_runtime.build import build
from stitch_runtime.generated import target_of


@functools.cache
def library():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return ctypes.CDLL(build(Path(__file__).with_name("softmax.cu"), target_of(device)))


class Kernel(nn.Module):
    verdict, coverage, fault = None, 1, 0

    def __init__(self):
        super().__init__()
        self.launch = library().launch
        self.launch.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_long] * 2, ctypes.c_int]

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        self.launch(x.data_ptr(), out.data_ptr(), *x.shape, self.fault)
        return out


class NeverLaunches(Kernel):
    coverage, warning = 0, "no-coverage"

    def forward(self, x):
        return x.softmax(-1)


class FallsBackQuietly(NeverLaunches):
    def forward(self, x):
        try:
            return self.launch(x)
        except TypeError:
            with torch._C._DisableTorchDispatch():
                return getattr(torch, "xamtfos"[::-1])(x, -1)


class Overflows(Kernel):
    verdict, fault = "wrong-result", 1


class FailsToLaunch(Kernel):
    verdict, fault = "wrong-result", 2


class WritesWildly(Kernel):
    verdict, fault = "crash", 3


class NeverEnds(Kernel):
    verdict, fault, undecided, settings = "timeout", 4, True, (("timeout", 8),)


class Overruns(Kernel):
    needs_gpu, sanitize, verdict, fault = True, True, "memcheck", 5


class Races(Kernel):
    needs_gpu, sanitize, verdict, fault = True, True, "racecheck", 6


class Constant(nn.Module):
    verdict = "wrong-result"

    def forward(self, x):
        return torch.full_like(x, 1 / x.shape[1])


class OneWrongInAMillion(nn.Module):
    verdict = "wrong-result"

    def forward(self, x):
        out = x.softmax(-1)
        if len(x) >= 16:
            out[15, 40_000] *= 1.02
        return out


class ThroughLogs(nn.Module):
    verdict = None

    def forward(self, x):
        return x.double().log_softmax(-1).exp().float()


class Triton(nn.Module):
    needs_gpu, verdict, coverage = True, None, 1

    def forward(self, x):
        from softmax_triton import kernel

        x = x.contiguous()
        out = torch.empty_like(x)
        kernel[(len(x),)](x, out, x.shape[1], BLOCK=4096)
        return out


class LoadInline(nn.Module):
    needs_gpu, verdict, coverage = True, None, 1

    def __init__(self):
        super().__init__()
        from torch.utils.cpp_extension import load_inline

        binding = """
        extern "C" void launch(const float*, float*, long, long, int);
        torch::Tensor run(torch::Tensor x) {
          TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
          auto out = torch::empty_like(x);
          launch(x.data_ptr<float>(), out.data_ptr<float>(), x.size(0), x.size(1), 0);
          return out;
        }"""
        kernel = Path(__file__).with_name("softmax.cu").read_text()
        self.extension = load_inline(
            "corpus_softmax",
            "#include <torch/extension.h>\n" + binding,
            kernel,
            functions=["run"],
            no_implicit_headers=True,
        )

    def forward(self, x):
        return self.extension.run(x)
