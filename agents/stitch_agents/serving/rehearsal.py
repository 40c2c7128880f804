"""Checks Dynamo's graph against eager PyTorch, on copies of a call's arguments if it can.

The Verifier shows that a program computes its graph. But Dynamo may have traced something other
than what Python does, and libraries take other paths while they are being traced.
"""

import copy
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.nn.attention import SDPBackend, sdpa_kernel

from stitch_compiler.frontends.dynamo.views import is_written, tensors_of
from stitch_compiler.frontends.origins import is_library_file
from stitch_runtime import trees
from stitch_runtime.abi import TF32_MATMUL
from stitch_runtime.requirements import precision_flags

_ARGUMENT = re.compile(r"L(_|\[')(kw)?args(?!.*(closure|defaults|globals))")
"""The way into one. A function among them is not copied, nor what it leads to."""
_GLOBAL = re.compile(r"G\['__import_(\w+)'\]")
_TF32_EPSILON = 2.0**-10


def _is_private(way: str) -> bool:
    """Whether it leads into an argument, or into a library's own bookkeeping."""
    if found := _GLOBAL.search(way):
        module = sys.modules.get(found[1].replace("_dot_", "."))
        return is_library_file(getattr(module, "__file__", None) or "")
    return bool(_ARGUMENT.search(way))


def writes_only_arguments(graph: fx.Graph) -> bool:
    inputs = graph.find_nodes(op="placeholder")
    return all(_ARGUMENT.match(str(node.target)) for node in inputs if is_written(node))


def changed() -> list[str]:
    """The ways to the objects that were there before the frame that Dynamo traces changed them."""
    modified = InstructionTranslator.current_tx().output.side_effects._get_modified_vars()
    made = (AttributeMutationNew, ValueMutationNew)
    sources = (each.source for each in modified if not isinstance(each.mutation_type, made))
    return [source.name if source else "" for source in sources]


def changes_only_arguments() -> bool:
    """Whether the frame that Dynamo has just traced could be run twice, on copies of those."""
    return all(map(_is_private, changed()))


def tolerance_of(graph: fx.Graph) -> float:
    """Half the digits of its coarsest type, since eager may choose other kernels."""
    types = {tensor.dtype for node in graph.nodes for tensor in tensors_of(node)}
    steps = [torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point]
    return math.sqrt(max([*steps, _TF32_EPSILON * bool(precision_flags() & TF32_MATMUL)]))


class Uncopyable(BaseException):
    pass


def copy_of(given: Any, module: torch.nn.Module) -> Any:
    """What belongs to the module is not copied."""
    held = (*module.modules(), *module.parameters(), *module.buffers())
    try:
        return copy.deepcopy(given, {id(each): each for each in held})
    except Exception as error:  # whatever a user's class raises, or a lack of memory
        raise Uncopyable from error


def holds_any(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> bool:
    held = {*map(id, (*module.parameters(), *module.buffers()))} if tensors else set()
    return not held.isdisjoint(map(id, tensors))


@contextmanager
def watching_padding(module: torch.nn.Module, differ: Callable[[str], None]) -> Iterator[None]:
    """An untraced encoder gives zeros where it is padded, which this call's mask may not show."""

    def watch(encoder: Any, args: Any, kwargs: Any) -> None:
        mask = kwargs.get("src_key_padding_mask", args[2] if args[2:] else None)
        if mask is not None and encoder.use_nested_tensor and not encoder.training:
            differ("the padded positions of a TransformerEncoder with enable_nested_tensor")

    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, torch.nn.TransformerEncoder):
                hooks.enter_context(part.register_forward_pre_hook(watch, with_kwargs=True))
        yield


def _are_close(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> bool:
    if (got.shape, got.dtype, got.device) != (want.shape, want.dtype, want.device):
        return False
    if got.layout is not torch.strided or got.is_nested or got.is_meta or torch.equal(got, want):
        return True
    if not (got.is_floating_point() or got.is_complex()):  # an argmax may fall either way
        return int((got != want).sum()) <= tolerance * got.numel()
    is_finite = want.isfinite()
    if not torch.equal(got.isfinite(), is_finite):
        return False
    wide = torch.promote_types(got.dtype, torch.float32)
    error, size = (
        torch.linalg.vector_norm(each.where(is_finite, 0), dtype=wide)
        for each in (got - want, want)
    )
    return not error > tolerance * size


def _parts(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return getattr(value, "__dict__", None)


def _differences(got: Any, want: Any, way: str, tolerance: float, seen: set[int]) -> Iterator[str]:
    if got is want:
        return
    if isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor):
        yield from [] if _are_close(got, want, tolerance) else [way]
    elif isinstance(want, float) and isinstance(got, float):
        is_close = math.isclose(got, want, rel_tol=tolerance) or (got != got and want != want)
        yield from [] if is_close else [way]
    elif isinstance(want, int | str | torch.Tensor | None) or type(got) is not type(want):
        yield from [] if type(got) is type(want) and got == want else [way]
    elif id(want) not in seen and (theirs := _parts(want)) is not None:
        seen.add(id(want))
        ours = _parts(got) or {}
        for key in {*ours, *theirs}:
            yield from _differences(ours.get(key), theirs.get(key), f"{way}.{key}", tolerance, seen)


def is_equal(got: object, want: object) -> bool:
    return next(_differences(got, want, "", 0, set()), None) is None


def same_draws() -> Any:
    on_gpu = torch.cuda.is_initialized()
    return torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else [])


def first_difference(
    module: torch.nn.Module,
    arguments: Sequence[Any],
    calls: Sequence[Callable[..., Any]],
    tolerance: float,
) -> str | None:
    """Where two ways to call the module differ: in the result, or in what they do to arguments.

    They may only have picked two attention kernels, whose rounding a deep model or a router has
    magnified. So a difference must show again when both have the same one.
    """

    def outcome(call: Callable[..., Any]) -> dict[str, Any]:
        args, kwargs = copy_of(arguments, module)
        with same_draws():
            return {"result": call(module, args, kwargs), "args": args, "kwargs": kwargs}

    def difference() -> str | None:
        want, got = map(outcome, calls)
        return min((way[1:] for way in _differences(got, want, "", tolerance, set())), default=None)

    if difference() is None:
        return None
    with sdpa_kernel(SDPBackend.MATH):
        return difference()


def _tensors(value: object, way: str, seen: dict[int, object]) -> Iterator[tuple[str, Any]]:
    """Those that it leads to, each with the way there. `seen` keeps them, and so their ids."""
    if id(value) not in seen and not isinstance(value, type | ModuleType):
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            yield way, value
        else:
            for key, part in [*(_parts(value) or {}).items()]:
                yield from _tensors(part, f"{way}.{key}", seen)


class Forecast:
    """What the graph makes of a call that is about to run in eager PyTorch, with its effects."""

    def __init__(self, traced: fx.GraphModule, inputs: Sequence[Any], scope: object) -> None:
        """`scope` has the module and its arguments."""
        nodes = traced.graph.find_nodes(op="placeholder")
        written = {n: inputs[n] for n, node in enumerate(nodes) if is_written(node)}
        copies = copy.deepcopy(written)
        given = dict(enumerate(inputs)) | copies
        with same_draws():
            self._results = [*trees.tensors_in(traced(*given.values()))]
        self._written = [(nodes[n].name, copies[n], real) for n, real in written.items()]
        self._scope = scope
        self._old = {id(tensor): tensor for _, tensor in _tensors((scope, inputs), "", {})}

    def first_difference(self, result: object, tolerance: float) -> str | None:
        """A write that the graph did not make, or a new tensor that is none of its results."""
        pairs = [(name, [got], want) for name, got, want in self._written]
        found = _tensors({"result": result, "call": self._scope}, "", dict(self._old))
        pairs += [(way[1:], self._results, want) for way, want in found]
        missed = (w for w, gots, x in pairs if not any(_are_close(g, x, tolerance) for g in gots))
        return next(missed, None)
