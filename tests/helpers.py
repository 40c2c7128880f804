"""Stitches modules in this process, and runs jobs in workers."""

import copy
import inspect
import math
import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass, fields
from pathlib import Path

import torch
from torch import nn
from torch.utils import _pytree as pytree

from stitch_agents.jobs import Build, Job, Profiling, Run, Serving, Target, Verify
from stitch_compiler.emit.generated_module import emit
from stitch_compiler.frontends.capture import capture
from stitch_compiler.frontends.export import Call
from stitch_compiler.options import Options
from stitch_compiler.plan import Plan, plan
from stitch_runtime import build, support
from stitch_runtime.build.compiling import _compiler
from stitch_runtime.importing import import_file

ROOT = Path(__file__).parent.parent


class Function(nn.Module):
    """`function(self, *inputs)` as a module, with the given submodules and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def planned(module, *args, axes=None, precision="match", options=None, **kwargs) -> Plan:
    module.eval()
    captured = capture(module, Call.of(module, args, kwargs), axes)
    return plan(captured, Options(precision, **(options or {})))


def kinds(made: Plan):
    return [step.kind for step in made.steps if step.kind != "prepare"]


@dataclass
class Stitched:
    original: nn.Module
    plan: Plan
    wrapper: Path

    @property
    def cuda(self):
        return self.wrapper.with_suffix(".cu")

    @property
    def in_numbers(self):
        """The CUDA with each kernel's constants written out, and multiplied together."""

        def written_out(kernel):
            for name, value in reversed(re.findall(r"\b([A-Z]\w*) = ([\w *]+)[,;]", kernel)):
                kernel = re.sub(rf"\b{name}\b(?! =)", value, kernel)
            return re.sub(
                r"\b\d+( \* \d+)+\b",
                lambda found: str(math.prod(map(int, found[0].split("*")))),
                kernel,
            )

        return "".join(map(written_out, re.split(r"(?<=\n\n)(?=// )", self.cuda.read_text())))

    def instances(self, device="cpu"):
        """A copy of the original, and a drop-in with the same weights."""
        original, drop_in = (copy.deepcopy(self.original).to(device) for _ in range(2))
        drop_in.__class__ = getattr(import_file(self.wrapper), type(original).__name__)
        return original, drop_in


def stitch(folder, module, *args, **options) -> Stitched:
    made = planned(module, *args, **options)
    wrapper = folder / "case_cuda.py"
    text = emit(made, Path(inspect.getfile(type(module))), type(module).__name__, wrapper)
    support.install(folder)
    wrapper.write_text(text.module)
    wrapper.with_suffix(".cu").write_text(text.cuda)
    return Stitched(module, made, wrapper)


def randomised(module):
    """With nothing left at a default that could hide a mistake."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.copy_(torch.rand_like(tensor) + (0.5 if "var" in name else -0.3))
    return module


def assert_matches(given, wanted, tolerance=2e-5):
    """Each result has the original's type, shape and values, relative to that result's size."""
    (given, given_tree), (wanted, wanted_tree) = map(pytree.tree_flatten_with_path, (given, wanted))
    assert given_tree == wanted_tree
    for (path, got), (_, want) in zip(given, wanted, strict=True):
        if not torch.is_tensor(want):
            assert got == want
            continue
        exact = not want.is_floating_point()
        relative = 0 if exact else max(tolerance, 4 * torch.finfo(want.dtype).eps)
        scale = want.double().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        torch.testing.assert_close(
            got,
            want,
            rtol=relative,
            atol=relative * scale,
            equal_nan=True,
            msg=lambda text, path=path: f"{pytree.keystr(path)}: {text}",
        )


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def edit(path, old, new):
    text = path.read_text()
    assert old in text, f"{old!r} is not in {path.name}"
    path.write_text(text.replace(old, new, 1))


def line_with(path, text):
    return next(n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line)


def job(pool, command, target, candidate=None, **options):
    """Each option is a field of the request, of `Serving`, or of the job."""

    def made(kind):
        return kind(**{f.name: options.pop(f.name) for f in fields(kind) if f.name in options})

    request = made({"run": Run, "verify": Verify, "build": Build, "profile": Profiling}[command])
    target = Target.parse(str(target))
    options |= {"serving": made(Serving), "candidate": candidate and Target.parse(str(candidate))}
    options.setdefault("seed", 1)
    return pool.start(Job(request, target, str(target.path.parent), **options)).wait()


def assert_compiles(cuda, arch="sm_80"):
    """Only the GPU's code, which takes a third as long as a build."""
    nvcc = _compiler(arch, [build.read_sources(cuda)], portable=False)
    nvcc._translate(cuda, "-cubin", cubin := cuda.with_suffix(".cubin"))
    assert cubin.read_bytes().startswith(b"\x7fELF")


def codes(result):
    return [finding.code for finding in result.findings]


def module_source(body, name="Model", inputs="torch.randn(4, 32)", parts="nn.Linear(32, 32)"):
    return f"""
import torch
from torch import nn

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = {parts}

    def forward(self, x, y=None):
        {body}

def get_inputs():
    return [{inputs}]
"""


def printed(script, **variables):
    """The numbers that a script prints."""
    done = subprocess.run(
        [sys.executable, script], env=os.environ | variables, stdout=subprocess.PIPE, check=True
    )
    return [*map(float, done.stdout.split())]


def write_package(folder):
    """A project as users have them, with no example inputs. Returns its layers and its script."""
    return [
        Path(shutil.copytree(ROOT / "tests/package", folder, dirs_exist_ok=True), name)
        for name in ("net/layers.py", "predict.py")
    ]


SMALL_MODEL = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 64)
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        y = torch.relu(self.fc(x))
        return torch.tanh(self.norm(y)) * 2


def get_inputs():
    return [torch.rand(4, 16)]
"""
