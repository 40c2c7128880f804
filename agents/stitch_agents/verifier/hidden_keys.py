"""Keeps a NaN or an infinity at a masked key from reaching an attention's result.

PyTorch's attention reads every key, and there NaN - inf and 0 * NaN are NaN. One that skips what
the mask hides is as right. With this in the float64 run, the two references disagree on just those
elements, and so they are not judged. A NaN at a visible key must still reach all that it does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from stitch_compiler.passes.decode_fusion import NEGLIGIBLE
from stitch_runtime.subclasses import is_wrapper

aten = torch.ops.aten


def _is_mask(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() and tensor.min() <= NEGLIGIBLE and tensor.max() < torch.inf)


def _are_plain(args: Any) -> bool:
    return all(torch.is_tensor(x) and x.is_floating_point() and not is_wrapper(x) for x in args)


class _Hiding(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (aten.add.Tensor, aten.add_.Tensor) and _are_plain(args[:2]):
            for mask in args[:2]:
                if mask is not result and _is_mask(mask):
                    result.copy_(result.where(result.isfinite() | (mask > NEGLIGIBLE), mask))
        elif func is aten.bmm.default and _are_plain(args) and not args[1].isfinite().all():
            weights, is_bad = args[0], ~args[1].isfinite()
            is_reached = func((weights != 0).float(), is_bad.float()) > 0
            result = result.where(is_reached, func(weights, args[1].masked_fill(is_bad, 0)))
        return result


@contextmanager
def hiding_masked_keys() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), _Hiding():  # type: ignore[no-untyped-call]
        yield
