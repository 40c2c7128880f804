"""Starts CUDA and its libraries, which takes seconds, while the process has other things to do."""

import threading
from contextlib import suppress

import torch
from torch.nn import functional

from stitch_agents.models.context import Context


def warm(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> None:
    with suppress(Exception):  # whatever is wrong shows again in the real work, with its cause
        for dtype in dtypes:
            image = torch.zeros(2, 8, 8, 8, dtype=dtype, device=device)
            functional.conv2d(image, torch.zeros(8, 8, 3, 3, dtype=dtype, device=device))
            functional.linear(image[0, 0], image[0, 0], image[0, 0, 0])


def start_warming(context: Context) -> None:
    """For the reference, in its own precision and in float64. It draws no random number."""
    if context.on_gpu and not context.job.crowded:
        dtypes = (torch.float32, torch.float64)
        threading.Thread(target=warm, args=(context.device, dtypes), daemon=True).start()
