"""Keeps the size of an image fixed until it changes.

Convolutions have more fast kernels at a known size, and a model that cuts its image into windows
takes minutes to trace at an open one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stitch_agents.serving.backend import Backend

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def steady_images(
    backend: Backend, module: nn.Module, args: Any, kwargs: Any
) -> list[torch.Tensor]:
    """The arguments that look like images, and have had one size so far."""
    if not any(isinstance(part, _CONVOLUTIONS) for part in module.modules()):
        return []
    return [
        value
        for place, value in (*enumerate(args), *kwargs.items())
        if torch.is_tensor(value) and value.ndim > 3 and not value.is_nested
        if not backend.varies(f"{id(module)} {place}", hash(value.shape[2:]), False)
    ]


@contextmanager
def with_fixed_sizes(images: Sequence[torch.Tensor]) -> Iterator[None]:
    """For Dynamo. The caller's tensors keep no mark, unless it has marked them itself."""
    unmarked = [image for image in images if not any("_dynamo" in name for name in vars(image))]
    for image in unmarked:
        torch._dynamo.mark_static(image, [*range(2, image.ndim)])
    try:
        yield
    finally:
        for attributes in map(vars, unmarked):
            for name in [name for name in attributes if "_dynamo" in name]:
                del attributes[name]
