"""Compares a program of format 1 with eager, once, where its record cannot vouch for the code.

Such a program only writes new tensors, so a trial run of it changes nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from stitch_runtime import paths, trees
from stitch_runtime.engine import Engine
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import Call, GeneratedClass
from stitch_runtime.held import rebound_state
from stitch_runtime.record import Record
from stitch_runtime.requirements import precision_flags


def confirm(
    generated: GeneratedClass,
    module: torch.nn.Module,
    call: Call,
    engine: Engine,
    state: Mapping[str, torch.Tensor],
) -> None:
    """Raises if the results differ, in this call and in every later one."""
    record, device = generated.record, engine.device
    if not (generated.refusal or engine.capturing()):
        rebound = {path: rebound_state(module, path, engine) for path in record.rebound}
        with _undone(module, device, {}, []):
            frame = engine.run({**call.inputs, **state, **rebound}, call.sizes)
        result = trees.build(record.returns, frame.tensor, call.sizes, device, generated.namespace)
        with _undone(module, device, state, record.rebound):
            args, kwargs = trees.map_tensors((call.args, dict(call.kwargs)), torch.Tensor.clone)
            wanted = trees.tensors_in(generated.original.forward(module, *args, **kwargs))
            pairs = zip(trees.tensors_in(result), wanted, strict=False)
            agrees = all(_is_close(record, *pair) for pair in pairs)
        if agrees:
            generated.unconfirmed = []
        else:
            files = " or ".join(generated.unconfirmed[:3])
            generated.refusal = f"its results differ from forward's: {files} may have changed"
    if generated.refusal:
        raise NotCompiledError(generated.refusal)


@contextmanager
def _undone(
    module: torch.nn.Module,
    device: torch.device,
    state: Mapping[str, torch.Tensor],
    rebound: list[str],
) -> Iterator[None]:
    """Afterwards the random generators, and these tensors of the module's, are as they were."""
    values = [(tensor, tensor.clone()) for tensor in state.values()]
    held = {path: paths.resolve(module, path) for path in rebound}
    with torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad():
        try:
            yield
        finally:
            for tensor, old in values:
                tensor.copy_(old)
            for path, tensor in held.items():
                paths.assign(module, path, tensor)


def _is_close(record: Record, given: torch.Tensor, wanted: torch.Tensor) -> bool:
    """To 16 roundings, which leaves a right program room in a deep model."""
    if given.shape != wanted.shape:
        return False
    if not wanted.is_floating_point():  # a tie may go either way
        return bool((given.to(wanted.device) != wanted).sum() <= max(1, wanted.numel() // 8))
    types = [wanted.dtype, *[torch.bfloat16] * (record.precision == "fast")]
    types += [torch.float16] * (wanted.is_cuda and bool(precision_flags()))  # as TF32 rounds
    tolerance = max(1e-3, *(16 * torch.finfo(dtype).eps for dtype in types))
    given, wanted = (t.to(wanted.device).double().nan_to_num(0, 0, 0) for t in (given, wanted))
    return bool((given - wanted).norm() <= tolerance * wanted.norm())
