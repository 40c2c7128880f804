"""Two problems for the training's tests, scripted replies to them, and ways to save time."""

from dataclasses import replace

from scripted import cuda
from stitch_agents.jobs.runners import job_archive
from stitch_agents.jobs.runners.base import Runner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

POINTWISE = """
import torch


class Model(torch.nn.Module):
    def forward(self, x, y):
        return torch.tanh(x) + y


def get_inputs():
    return [torch.randn(33), torch.randn(33)]
"""

UNKNOWN_OPERATORS = """
import torch


@torch.library.custom_op("case::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x


@torch.library.custom_op("case::wave", mutates_args=())
def wave(x: torch.Tensor) -> torch.Tensor:
    return x * torch.tanh(x) + x


negate.register_fake(torch.empty_like)
wave.register_fake(torch.empty_like)


class Model(torch.nn.Module):
    def forward(self, x):
        return wave(negate(x))


def get_inputs():
    return [torch.randn(33)]
"""


def recipe(model=MODEL, **sections):
    """As TOML. Its seed holds out the problem with the unknown operators."""
    tables = {"model": f'name = "{model}"\ndtype = "float32"\nshare-prefixes = true'}
    tables["data"] = "held-out = 0.5\nfaults = 1"
    for name, lines in sections.items():
        tables[name.rstrip("_")] = f"{tables.get(name.rstrip('_'), '')}\n{lines}"
    return "seed = 1\n" + "".join(f"[{name}]\n{lines}\n" for name, lines in tables.items())


def reply(step, tensors, expression, inputs="x", before="", after=""):
    pointers = "".join(f"const float* {name}, " for name in inputs)
    given = "".join(f"In<float> {name}, " for name in inputs)
    data = "".join(f"{name}.data, " for name in inputs)
    return cuda(f"""
{before}
__global__ void own({pointers}float* out, int64_t count) {{
  const int64_t i = thread_index();
  if (i < count) out[i] = {expression};
}}

void launch_own(const Launch& at, {given}Out<float> out) {{
  own<<<blocks_for(out.numel()), block_size, 0, at.stream>>>({data}out.data, out.numel());
}}

void stitch::define(Program& p) {{
  p.step("{step}", "model.py:6", launch_own, {tensors});
  {after}
}}""")


class Parcelled(Runner):
    """Runs each job as a Ray worker does, in a copy of its files.

    The replies are the tests' own, so it saves the six seconds that a sandbox takes to start.
    """

    def __init__(self, real):
        self.real, self.slots, self.jobs = real, real.slots, []

    def run(self, job, progress=lambda _: None, cancelled=None):
        self.jobs.append(job)
        job = replace(job, sandbox=False, seed=1)
        packed = job_archive.pack(job)
        return job_archive.unpack(job, packed, job_archive.carry_out(packed, self.real))
