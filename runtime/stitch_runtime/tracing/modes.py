"""Runs `forward` on fake tensors, and tells a `Recording` what it does.

The module keeps its real tensors, so that other threads can go on using it. Each is exchanged for
a fake one as it reaches an operator.
"""

import inspect
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stitch_runtime import abi, trees
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.requirements import precision_flags
from stitch_runtime.subclasses import is_wrapper
from stitch_runtime.tracing.fingerprint import Recording, draws, written_by
from stitch_runtime.tracing.reach import is_torch_code
from stitch_runtime.tracing.reads import Reads, users_line
from stitch_runtime.tracing.sizes import Tracked, track, untracked
from stitch_runtime.tracing.tape import Step, Tape

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_INDICES = (torch.int32, torch.int64)
_LAYOUT = {"is_contiguous", "stride", "dim_order", "as_strided"}
_FAST_PATH_TESTS = {"__bool__", "_nested_tensor_from_mask_left_aligned"}


@contextmanager
def _unwatched() -> Iterator[None]:
    """What PyTorch reads in order to work out a shape is none of `forward`'s reads."""
    watcher = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)


def is_transformed(args: object) -> bool:
    """Whether a call works on tensors within `vmap` or the like. The one that ends it does not."""
    return torch._C._are_functorch_transforms_active() and bool([*trees.tensors_in(args)])


def _recurrent_results(given: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """PyTorch would step through time, which takes most of a minute for a long sequence."""
    x, states = given["input"], list(trees.tensors_in(given["hx"]))
    out = x.new_empty((*x.shape[:2], states[0].shape[2] * (1 + given["bidirectional"])))
    return out, *(state.new_empty(state.shape) for state in states)


def _patterns(operator: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands that give only their shape, type or device."""
    if operator.endswith("_like") or operator.startswith("new_"):
        return args[:1]
    return args[1:2] if operator.endswith("_as") or operator == "to" else ()


class Operators(TorchDispatchMode):
    def __init__(self, recording: Recording, on_indexing: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording, self._on_indexing = recording, on_indexing
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)
        self.tape = Tape()
        self.sizes: list[Tracked] = []
        """Those among the arguments of the function that is running."""
        self.precision_flags = abi.TF32_CONV | abi.TF32_MATMUL
        """Those that have been on at every operator."""
        self.valued: set[int] = set()
        """The ids of the real tensors whose values have reached an operator."""
        self._is_recording = True

    def release(self) -> None:
        """The fake mode lives until a garbage collection, and weak references to the module's
        tensors would keep `swap_tensors` from working on them."""
        self.fakes.fake_tensor_converter.meta_converter.describer.lookup_tensor.clear()

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        self._is_recording = False
        try:
            yield
        finally:
            self._is_recording = True

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        node, fake = self.recording.node(tensor), self.fakes.from_tensor(tensor)
        self.recording.put(fake, node)
        self.valued.add(id(tensor))
        self.tape.reals[id(fake)] = tensor
        return fake

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _unwatched():
            if op.namespace in ("prim", "profiler"):
                return op(*args, **kwargs or {})
            if any(map(is_wrapper, trees.tensors_in((args, kwargs)))):
                with self:  # as in eager, a subclass gets the parts of a composite operator
                    return op.decompose(*args, **kwargs or {})
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        self.precision_flags &= precision_flags()
        if name == "_cudnn_rnn_flatten_weight":
            return torch.empty(0)
        if name == "lift_fresh":  # a literal, which PyTorch's fake mode keeps the value of
            self.recording.node(args[0])
            self.recording.literals.pop(id(args[0]), None)
        else:
            patterns = {*map(id, _patterns(name, args))} - self.valued
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.fake, (args, kwargs))
            self.valued -= patterns
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        if any(tensor.dtype in _INDICES for tensor in trees.tensors_in(given)):
            self._on_indexing()
            self.recording.held_by_last_index = len(self.recording.held)
        if name in _RECURRENT and "input" in given:
            result = _recurrent_results(given)
        elif op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            result = op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        else:
            result = op(*args, **kwargs)
        if not op._schema.is_mutable:  # a result that is an operand needs a node of its own
            result = pytree.tree_map_only(torch.Tensor, self._distinct, result)
        self._put_on_tape(op, (args, kwargs), given, result)
        if self._is_recording:
            self.recording.operator(op, given, pytree.tree_leaves(result), self.sizes, users_line())
        return result

    def _put_on_tape(self, op: Any, arguments: Any, given: dict[str, Any], result: Any) -> None:
        name, operands, varies = op.overloadpacket.__name__, [*trees.tensors_in(given)], False
        for pattern in trees.tensors_in(_patterns(name, arguments[0])):
            del operands[[*map(id, operands)].index(id(pattern))]
            gives_shape = not (name.startswith("new_") or name in ("to", "type_as"))
            varies = gives_shape and self.recording.node(pattern).varies
        tensors = operands, written_by(op, given), [*trees.tensors_in(result)]
        step = Step(op, arguments, *tensors, draws(op, given), varies or bool(self.sizes))
        self.tape.steps.append(step)

    def _distinct(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.alias(tensor) if self.recording.knows(tensor) else tensor


class Functions(TorchFunctionMode):
    """Sees what never becomes an operator: questions about tensors, and indices that take all."""

    def __init__(self, operators: Operators, varying: Container[int], reads: Reads) -> None:
        self._reads = reads
        self._operators, self._recording, self._varying = operators, operators.recording, varying
        self.reads_layout = False
        self.met: dict[int, torch.Tensor] = {}
        """The real tensors that any function was given, by their ids."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_transformed(args):
            raise NotCompiledError("it uses vmap or another transform of torch.func")
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
        self._operators.sizes = [*_sizes_in((args, [*kwargs.values()]))]
        for tensor in trees.tensors_in((args, kwargs)):
            if not (isinstance(tensor, FakeTensor) or is_wrapper(tensor)):
                self.met[id(tensor)] = tensor
        if name == "multi_head_attention_forward":
            return self._attention(func, args, kwargs)
        if args and isinstance(args[0], torch.Tensor) and not is_wrapper(args[0]):
            return self._method(name, func, args, kwargs, sys._getframe(1))
        return _call(func, args, kwargs)

    def _method(self, name: str, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        tensor, recording = args[0], self._recording
        is_real = not isinstance(tensor, FakeTensor)
        if name in _FAST_PATH_TESTS and caller.f_code.co_filename == transformer.__file__:
            return False  # they read a mask's values, to choose between two ways to one result
        if name == "data":
            return tensor.detach()
        if name == "data=":
            return recording.write(tensor, recording.compute(name, args, users_line()))
        if name in ("tolist", "numpy", "__array__") and is_real:
            recording.literals[id(tensor)] = tensor
            with _disable_current_modes():
                return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._index(name, func, args)
        result = _call(func, args, kwargs)
        if name == "contiguous":
            result = result.detach()
            recording.may_copy(tensor, result)
        if is_torch_code(caller.f_code):
            return result
        self.reads_layout |= name in _LAYOUT
        if name in ("requires_grad", "grad"):
            self._reads.note_attribute(tensor, name)
        elif name in ("shape", "size", "numel", "nelement") and not is_real:
            return self._tracked(name, tensor, [*args[1:], *kwargs.values()], result)
        return result

    def _index(self, name: str, func: Any, args: tuple[Any, ...]) -> Any:
        """PyTorch drops `[:32]` from a shorter axis, but at another size it would count."""
        recording, tensor = self._recording, args[0]
        # A list picks along one axis, and a tuple along several.
        node = recording.compute(name + " list" * (type(args[1]) is list), args, users_line())
        slices = (each for each in pytree.tree_leaves(args[1]) if type(each) is slice)
        self._operators.sizes += _sizes_in([(each.start, each.stop) for each in slices])
        with self._operators.unrecorded():
            result = func(self._operators.fake(tensor), *untracked(args[1:]))
        if result is None:
            return recording.write(tensor, node)
        is_view = result.untyped_storage() is self._operators.fake(tensor).untyped_storage()
        recording.derive(result, node, 0, recording.node(tensor) if is_view else None)
        return result

    def _attention(self, func: Any, args: Any, kwargs: Any) -> Any:
        """One operator, since PyTorch's releases compose it differently."""
        signature, recording = inspect.signature(func), self._recording
        given = signature.bind(*args, **kwargs).arguments
        chosen = {k: v for k, v in given.items() if v is not signature.parameters[k].default}
        dropout = chosen.pop("dropout_p") * chosen.pop("training", True)
        node = recording.compute(func.__name__, (chosen, float(dropout)), users_line())
        if dropout:
            recording.keep(node)
        with self._operators.unrecorded():
            results = _call(func, args, kwargs)
        for index, result in enumerate(trees.tensors_in(results)):
            recording.derive(result, node, index, None)
        return results

    def _tracked(self, name: str, tensor: torch.Tensor, axes: list[int], result: Any) -> Any:
        node, branches = self._recording.node(tensor), self._recording.branches
        if not node.varies:
            return result
        shape = [
            track(size, f"{node.value}[{axis}]", branches) if size in self._varying else size
            for axis, size in enumerate(tensor.shape)
        ]
        if name in ("numel", "nelement"):
            varies = any(isinstance(size, Tracked) for size in shape)
            return track(result, node.value, branches) if varies else result
        return torch.Size(shape) if isinstance(result, torch.Size) else shape[axes[0]]


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*untracked(args), **{name: untracked(given) for name, given in kwargs.items()})


def _sizes_in(value: object) -> Iterator[Tracked]:
    if isinstance(value, Tracked):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _sizes_in(item)
