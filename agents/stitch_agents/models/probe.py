"""Whether a module's output is worth computing: it must follow its input, and be stable."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_agents.jobs import JobError, Status
from stitch_agents.models.under_test import ModelUnderTest, blaming_input

LEAST_CHANGE = 1e-2
"""By which other inputs must change the output, relative to its size."""
MOST_ERROR = 2e-5
"""Of float32 against float64."""


def _output(model: ModelUnderTest, seed: int, dtype: torch.dtype) -> torch.Tensor:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", dtype if tensor.is_floating_point() else None)

    module = model.build(0)
    call = model.draw(module, seed)
    given: Any = pytree.tree_map_only(torch.Tensor, cast, (call.args, call.kwargs))
    with blaming_input(f"Calling {model.name}", model.target.file), torch.no_grad():
        returned = module.to("cpu", dtype)(*given[0], **given[1])
    return torch.cat([leaf.flatten().double() for leaf in pytree.tree_leaves(returned)])


def probe(model: ModelUnderTest) -> None:
    """Raises `JobError` if it is not. It runs on the CPU, where float32 is never TF32."""
    own, exact = (_output(model, 1, dtype) for dtype in (torch.float32, torch.float64))
    size, where = exact.norm(), (model.target.file, model.line)
    if not (own - exact).norm() <= MOST_ERROR * size:
        message = "The output is not finite, or rounding decides it."
        raise JobError.of(Status.BAD_INPUT, "unstable-output", message, *where)
    if (_output(model, 2, torch.float64) - exact).norm() <= LEAST_CHANGE * size:
        message = "The output hardly depends on the input."
        raise JobError.of(Status.BAD_INPUT, "constant-output", message, *where)
