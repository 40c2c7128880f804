"""Finds in a module the tensors that its program declares."""

import torch

from stitch_runtime import abi, paths, trees
from stitch_runtime.aliasing import flag_name
from stitch_runtime.engine import Engine
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Record


def held_state(record: Record, program: abi.Description) -> list[abi.TensorInfo]:
    """The module's tensors that `forward` writes to, named by their paths as weights are."""
    given = {leaf["tensor"] for leaf in record.argument_tensors()} | {*record.rebound}
    given.update(map(flag_name, record.aliasing.get("flagged", ())))
    return [info for info in program.declared("input", "state") if info.name not in given]


def weight_of(
    record: Record, module: torch.nn.Module, info: abi.TensorInfo, device: torch.device
) -> torch.Tensor:
    """The module's tensor, or the constant, that the program declares as `info`."""
    if info.name in record.constants:
        values = trees.build(record.constants[info.name], _no_tensor, {}, device)
        literal = torch.tensor(values, dtype=getattr(torch, info.dtype), device="cpu")
        return literal.reshape(info.shape)
    return _checked(paths.resolve(module, info.name), info, device)


def _no_tensor(name: str) -> torch.Tensor:
    raise KeyError(name)


def _checked(value: object, info: abi.TensorInfo, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or type(value.data) is not torch.Tensor:
        raise NotCompiledError(f"{info.name} is a {type(value).__name__}, not a plain tensor")
    if value.dtype is not getattr(torch, info.dtype) or list(value.shape) != info.shape:
        raise NotCompiledError(
            f"{info.name} is {value.dtype} {list(value.shape)}, "
            f"and was compiled as {info.dtype} {info.shape}"
        )
    # A plain attribute does not follow .to(), and the original may move it in each call.
    if value.device != device and (isinstance(value, torch.nn.Parameter) or info.role != "weight"):
        raise NotCompiledError(f"{info.name} is on {value.device}, and the inputs are on {device}")
    return value


def rebound_state(module: torch.nn.Module, path: str, engine: Engine) -> torch.Tensor:
    """State that `forward` replaces. If it is a plain attribute, `.to()` has left it behind."""
    value = paths.resolve(module, path)
    info = next(info for info in engine.example.declared("input") if info.name == path)
    if isinstance(value, torch.Tensor):
        value = value.detach().to(engine.device)
    return _checked(value, info, engine.device)
