"""The job of `stitch build --bundle`: writes what a program needs besides its library."""

import json
from pathlib import Path

import torch
from safetensors.torch import save

from stitch_agents.jobs import Bundle, JobError, Result, Status
from stitch_agents.models.context import Context
from stitch_agents.models.submodules import load_model
from stitch_agents.models.under_test import EXAMPLE_SEED
from stitch_runtime import abi, support
from stitch_runtime.errors import StitchError
from stitch_runtime.generated import GeneratedClass
from stitch_runtime.held import held_state, weight_of
from stitch_runtime.importing import import_file

_HEADER = """\
/* Where the program's weights lie in weights.safetensors, by slot. */
#pragma once

#include <stddef.h>

typedef struct {{
  const char* name;
  size_t offset, bytes;
}} stitch_weight;

/* The last entry has no name. */
static const stitch_weight stitch_weights[] = {{
{entries}    {{NULL, 0, 0}}}};
"""


def _needs_python(generated: GeneratedClass, program: abi.Description) -> str | None:
    record = generated.record
    if record.fallbacks:
        return f"{next(iter(record.fallbacks.values()))['operator']} runs in PyTorch"
    if record.updates or record.aliasing.get("flagged") or held_state(record, program):
        return "it changes its state or its arguments, which the wrapper does for it"
    return None


def _in_memory_order(weight: torch.Tensor, info: abi.TensorInfo) -> torch.Tensor:
    """A copy, since safetensors takes neither strides nor tensors that share memory."""
    order = sorted(range(weight.ndim), key=lambda axis: -info.strides[axis])
    return weight.detach().permute(order).clone(memory_format=torch.contiguous_format)


def _header(names: list[str], stored: bytes) -> str:
    start = 8 + int.from_bytes(stored[:8], "little")
    index = json.loads(stored[8:start])
    entries = []
    for name in names:
        first, last = index[name]["data_offsets"]
        entries.append(f"    {{{json.dumps(name)}, {start + first}, {last - first}}},\n")
    return _HEADER.format(entries="".join(entries))


def bundle(context: Context, request: Bundle) -> Result:
    model, wrapper, cpu = load_model(context), Path(request.wrapper), torch.device("cpu")
    module = model.build(EXAMPLE_SEED).to(cpu)
    context.report("Writing the weights")
    try:
        generated: GeneratedClass = getattr(import_file(wrapper), model.name)._stitch_class
        program = abi.Context(generated.library(cpu)).describe()
        if cause := _needs_python(generated, program) or generated.misfit(module):
            raise StitchError(cause)
        weights = {
            info.name: _in_memory_order(weight_of(generated.record, module, info, cpu), info)
            for info in program.declared("weight")
        }
    except StitchError as error:
        message = f"{model.name} cannot be bundled, because {error}."
        raise JobError.of(Status.BAD_INPUT, "cannot-bundle", message, wrapper) from error
    stored, folder = save(weights), Path(request.folder)
    files = {
        folder / "weights.safetensors": stored,
        folder / "weights.h": _header([*weights], stored).encode(),
        folder / "abi.h": (support.SOURCE / "abi.h").read_bytes(),
        **{folder / f"lib{arch}.so": Path(p).read_bytes() for arch, p in request.libraries.items()},
    }
    try:
        support.write_atomically(files)
    except OSError as error:
        message = f"The bundle cannot be written to {folder}: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, wrapper) from error
    return Result(Status.CORRECT, files={path.name: str(path) for path in files})
