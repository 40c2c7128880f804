"""A module for the language-model loop, scripted replies for it, and a runner that saves time."""

import re
from dataclasses import replace
from pathlib import Path

from scripted import cuda
from stitch_agents.jobs import Gain, Speedup, Timing
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.runners.dependencies import closure
from stitch_agents.jobs.runners.relocation import moved_back
from stitch_runtime.support import write_atomically

MODEL = """
import torch
from torch import nn


@torch.library.custom_op("loop_case::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


cube.register_fake(torch.empty_like)


class Model(nn.Module):
    def forward(self, x):
        return cube(torch.tanh(x)) * 2


def get_inputs():
    return [torch.randn(4, 32)]
"""


def step(name, expression, tensors, before="", host="", ms=10):
    """A reply that computes one step. `ScriptedClock` gives it the time `ms`."""
    return cuda(f"""
{before}
__global__ void own_{name}(const float* x, float* out, int64_t count) {{
  const int64_t i = thread_index();  // takes {ms} ms
  if (i < count) out[i] = {expression};
}}

void launch_own_{name}(const Launch& at, In<float> x, Out<float> out) {{
  {host}
  own_{name}<<<blocks_for(out.numel()), block_size, 0, at.stream>>>(x.data, out.data, out.numel());
}}

void stitch::define(Program& p) {{
  p.step("{name}", "model.py:15", launch_own_{name}, {tensors});
}}""")


_TIME = re.compile(r"takes ([\d.]+) ms")


def _code_beside(target):
    folder = target.path.parent
    return folder, "".join(path.read_text() for path in sorted(folder.glob("*.cu")))


def _ms_of(target):
    return min(map(float, _TIME.findall(_code_beside(target)[1])), default=10)


def scripted_gain(ms, rival_ms):
    ratio = rival_ms / ms
    whole = Speedup(ms, rival_ms, ratio, ratio * 0.997, ratio * 1.003, 32)
    return Gain(whole, whole)


class Remembering(Runner):
    """Runs each distinct job for real, once for all the tests that share this."""

    def __init__(self, real):
        self.real, self.slots, self.known, self.jobs = real, real.slots, {}, []

    def run(self, job, progress=lambda _: None, cancelled=None):
        self.jobs.append(job)
        folder, code = _code_beside(job.candidate or job.target)
        is_edit = bool(getattr(job.request, "trusted_cuda", None))
        key = (job.request.command, is_edit, _TIME.sub("", code))
        if job.request.command == "describe":
            key = "describe"
        if key not in self.known:
            result = self.real.run(job, progress, cancelled)
            paths = closure(map(Path, (result.files or {}).values()))
            files = {path.relative_to(folder): path.read_bytes() for path in paths}
            self.known[key] = (result, folder, files)
        result, first, files = self.known[key]
        write_atomically({folder / name: data for name, data in files.items()})
        return moved_back(result, first, folder)


class ScriptedClock(Runner):
    """Gives a correct result the least time that its comments state, or 10. It measures nothing.

    `change` may alter each result further, given its job.
    """

    def __init__(self, real, change=lambda job, result: result):
        self.real, self.slots, self.change = real, real.slots, change

    def run(self, job, progress=lambda _: None, cancelled=None):
        result = self.real.run(job, progress, cancelled)
        if not result.correct or job.request.command == "describe":
            return result
        ms = _ms_of(job.candidate or job.target)
        timing = Timing(ms, 0.1, 20, 0.1, 20 / ms, "faster")
        rival = getattr(job.request, "rival", None)
        gain = rival and scripted_gain(ms, _ms_of(rival.target))
        return self.change(job, replace(result, gpu="a scripted clock", timing=timing, gain=gain))
