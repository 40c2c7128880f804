"""Lowers each operator by its rule, else through PyTorch's decomposition, else not at all."""

import operator
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stitch_compiler.errors import CaptureError, UnsupportedError, require
from stitch_compiler.frontends.export import Captured, quietly
from stitch_compiler.frontends.functional import out_of_place
from stitch_compiler.frontends.origins import is_random
from stitch_compiler.frontends.quantised import FORMULAS, accumulates_fast
from stitch_compiler.ir.graph import (
    DTYPES,
    Compute,
    Fallback,
    Graph,
    Matmul,
    Node,
    Order,
    Origin,
    Value,
    contiguous,
)
from stitch_compiler.lowering.complex_numbers import can_lower
from stitch_compiler.lowering.rules import RULES, Site
from stitch_runtime import trees
from stitch_runtime.aliasing import flag_name
from stitch_runtime.record import Tree

MAX_DEPTH = 16
MAX_PARTS = 400
_KEPT_WHOLE = ("lstm", "gru", "rnn_tanh", "rnn_relu")
"""Decomposed, these would run far slower than PyTorch's own kernels."""
_NOT_DECOMPOSED = ("scaled_dot_product_attention", "cumsum", "cumprod")


def _with_defaults(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return positional, named


def _is_empty(fake: torch.Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in fake.shape)


class _Operator(TorchDispatchMode):
    """Lowers one operator of the graph. As a mode, it sees what a decomposition calls."""

    def __init__(self, whole: "_Lowering", node: fx.Node, values: dict[int, Value]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self._symbols, self._node, self._values = whole.captured.symbols, node, values
        self._origin, self._lowered = whole.captured.origins[node], whole.results
        self._alive: list[object] = []  # so that no id in `values` is used twice
        self._private: set[int] = set()  # made by the decomposition, and never viewed
        self._depth = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves = pytree.tree_leaves(result)
        if all(not isinstance(leaf, torch.Tensor) or _is_empty(leaf) for leaf in leaves):
            return result
        if func.is_view:
            self._private.discard(id(args[0]))
        elif func._schema.is_mutable:
            func = self._functional(func, args[0])
        else:
            self._private.update(map(id, leaves))
        self._alive.append(result)
        for fake, value in zip(leaves, self.lower(func, args, kwargs or {}, result), strict=True):
            if value is not None:
                self._values[id(fake)] = value
        return result

    def _functional(self, op: OpOverload, target: torch.Tensor) -> OpOverload:
        """An update of a tensor that nothing else can see is just a new value for it."""
        pure = out_of_place(op)
        if pure is None or id(target) not in self._private:
            raise UnsupportedError(f"it needs the in-place {op.overloadpacket.__name__}")
        return pure

    def _operand(self, fake: object) -> object:
        if isinstance(fake, torch.Tensor):
            if _is_empty(fake) and id(fake) not in self._values:
                return Value("empty", tuple(map(self._symbols.index, fake.shape)), fake.dtype)
            require(id(fake) in self._values, "an operand has no lowering")
            return self._values[id(fake)]
        require(not isinstance(fake, torch.SymBool), "a truth value comes from a size")
        if isinstance(fake, torch.SymFloat):
            return self._symbols.real(fake.node.expr)
        return self._symbols.index(fake) if isinstance(fake, torch.SymInt) else fake

    def lower(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> list[Value | None]:
        """A value for each result. None stands for one that the rule cannot give."""
        name = op.overloadpacket.__name__
        require(name not in _KEPT_WHOLE and not is_random(op), "it has no lowering")
        require(can_lower(name, (args, kwargs, result)), "it is on complex numbers")

        refusal = UnsupportedError(
            f"{name} has no lowering" if self._depth else "it has no lowering"
        )
        if rule := RULES.get(str(op)) or RULES.get(str(op.overloadpacket)):
            positional, named = _with_defaults(op, args, kwargs)
            site = Site(
                self._origin,
                self._symbols,
                self.nodes,
                positional,
                result,
                self._node,
                self._lowered,
            )
            positional, named = pytree.tree_map(self._operand, (positional, named))
            made = len(self.nodes)
            try:
                with _disable_current_modes():
                    values = rule(site, *positional, **named)
                return [values] if isinstance(values, Value) else list(values)
            except UnsupportedError as error:
                refusal = error
                del self.nodes[made:]
                if name in _NOT_DECOMPOSED or "upsample" in name:
                    raise

        require(
            self._depth < MAX_DEPTH and len(self.nodes) < MAX_PARTS, "it is too long decomposed"
        )
        self._depth += 1
        try:
            with self:
                # A composite first: its parts are nearer to our rules than the table's are.
                parts: Any = (FORMULAS.get(op) or op.decompose)(*args, **kwargs)
                if parts is NotImplemented and op in decomposition_table:
                    parts = decomposition_table[op](*args, **kwargs)
        finally:
            self._depth -= 1
        if parts is NotImplemented:
            raise refusal
        return [self._values.get(id(leaf)) for leaf in pytree.tree_leaves(parts)]


class _Lowering:
    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        self.graph = Graph(list(captured.symbols.sizes.values()), [], {})
        self.results: dict[fx.Node, list[Value | None]] = {}
        self.flags: dict[int, Value] = {}

    def order(self, fake: torch.Tensor) -> Order:
        """The memory order that PyTorch gives this tensor."""
        steps = [self.captured.symbols.index(stride).example for stride in fake.stride()]
        moving = [d for d, size in enumerate(fake.shape) if self.captured.symbols.index(size) != 1]
        if 0 in steps or all(steps[a] >= steps[b] for a, b in pairwise(moving)):
            return contiguous(fake.ndim)
        return tuple(sorted(range(fake.ndim), key=lambda d: -steps[d]))

    def tensor(self, name: str, fake: torch.Tensor) -> Value:
        if fake.dtype not in DTYPES:
            raise UnsupportedError(f"tensors of {fake.dtype} are not supported")
        return Value(name, tuple(map(self.captured.symbols.index, fake.shape)), fake.dtype)

    def value(self, node: fx.Node) -> Value:
        (value,) = self.results[node]
        assert value is not None
        return value

    def visit(self, node: fx.Node) -> None:
        fake = node.meta.get("val")
        if placeholder := self.captured.placeholders.get(node):
            assert isinstance(fake, torch.Tensor)
            value = self.tensor(placeholder.name, fake)
            value.role = "input" if placeholder.kind in ("argument", "state") else "weight"
            value.order = self.order(fake)
            self.graph.inputs += [value] * (value.role == "input")
            self.results[node] = [value]
        elif origin := self.captured.origins.get(node):
            if node.target is operator.getitem:
                whole: Any = node.args[0]
                position: Any = node.args[1]
                self.results[node] = [self.results[whole][position]]
            elif node.target is torch.ops.stitch.aliased.default:
                self.results[node] = [self.flag(node)]
            else:
                require(isinstance(node.target, OpOverload), "control flow is not supported")
                require("as_strided" not in str(node.target), "it depends on memory layout")
                require(not self.loses_elements(node), "it writes through unfold's windows")
                self.results[node] = self.operator(node, origin)
        elif str(node.target) in ("aten.item.default", "aten._local_scalar_dense.default"):
            raise UnsupportedError("it turns a tensor into a Python number")

    def loses_elements(self, node: fx.Node) -> bool:
        """PyTorch writes windows back into zeros, which is right only if they tile the tensor."""
        if node.target is not torch.ops.aten.unfold_backward.default:
            return False
        args: Any = node.args
        length = self.captured.symbols.index(node.meta["val"].shape[args[2]])
        return not (args[3] == args[4] and length.is_multiple_of(args[3]))

    def flag(self, node: fx.Node) -> Value:
        """The input that says whether a call such as `contiguous()` returns an alias."""
        call: Any = node.args[1]
        if call not in self.flags:
            self.flags[call] = Value(flag_name(call), (), torch.bool, "input", ())
            self.graph.inputs.append(self.flags[call])
        return self.flags[call]

    def wanted(self, node: fx.Node, origin: Origin) -> dict[int, str]:
        """The name of each result that is used."""
        if isinstance(node.meta["val"], torch.Tensor):
            return {0: origin.name}
        users: list[Any] = [user for user in node.users if user.users]
        return {user.args[1]: self.captured.origins[user].name for user in users}

    def operator(self, node: fx.Node, origin: Origin) -> list[Value | None]:
        op: Any = node.target
        values: dict[int, Value] = {}

        def fake_of(argument: fx.Node) -> Any:
            fake = argument.meta["val"]
            if isinstance(fake, torch.Tensor):
                values[id(fake)] = self.value(argument)
            return fake

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), fake_of)
        args, kwargs = _plain(args), _plain(kwargs)
        lowering = _Operator(self, node, values)
        mode: Any = detect_fake_mode(node.meta["val"])
        try:
            with mode, enable_python_dispatcher():
                results = lowering.lower(op, args, kwargs, node.meta["val"])
            require(all(results[n] for n in self.wanted(node, origin)), "its indices are used")
        except UnsupportedError as refusal:
            return self.fall_back(node, origin, str(refusal))
        except (RuntimeError, AssertionError, TypeError, NotImplementedError) as error:
            return self.fall_back(node, origin, f"decomposing it raised {error!r:.120}")
        for call in (new for new in lowering.nodes if isinstance(new, Matmul)):
            call.accumulates_fast = accumulates_fast(node)
        self.graph.nodes += lowering.nodes
        made = {value for new in lowering.nodes for value in new.writes}
        for position, name in self.wanted(node, origin).items():
            if (result := results[position]) in made and result:
                result.name = name
        return results

    def fall_back(self, node: fx.Node, origin: Origin, reason: str) -> list[Value | None]:
        op: Any = node.target
        operands: dict[str, tuple[Value, Order]] = {}

        def leaf(argument: object) -> Tree:
            if not isinstance(argument, fx.Node):
                raise UnsupportedError(
                    f"an argument of type {type(argument).__name__} cannot be kept"
                )
            fake = argument.meta["val"]
            if not isinstance(fake, torch.Tensor):
                return self.scalar(fake)
            operands[self.captured.name(argument)] = (self.value(argument), self.order(fake))
            return {"tensor": self.captured.name(argument)}

        args, kwargs = trees.spell((_plain(node.args), _plain(node.kwargs)), leaf)
        fakes, wanted = pytree.tree_leaves(node.meta["val"]), self.wanted(node, origin)
        results: list[Value | None] = [None] * len(fakes)
        for position, name in wanted.items():
            results[position] = result = self.tensor(name, fakes[position])
            result.order = self.order(fakes[position])
        call = {"operator": str(op), "args": args, "kwargs": kwargs}
        self.graph.nodes.append(Fallback(call, operands, results, (origin,), reason, is_random(op)))
        return results

    def scalar(self, fake: Any) -> Tree:
        if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool):
            return {"size": self.captured.symbols.python(fake.node.expr)}
        return fake

    def output(self, node: object) -> Tree:
        if not isinstance(node, fx.Node):
            kind = type(node).__name__
            raise CaptureError(f"forward returns a {kind}, which cannot be rebuilt from tensors.")
        if not isinstance(node.meta["val"], torch.Tensor):
            return self.scalar(node.meta["val"])
        name = self.captured.name(node)
        if name not in self.graph.outputs:
            # Fusion removes this copy wherever the result can be written in place.
            source = self.value(node)
            out = Value(f"{name}@out", source.shape, source.dtype, "output")
            out.order = self.order(node.meta["val"])
            self.graph.nodes.append(Compute.copy(source, out))
            self.graph.outputs[name] = out
        return {"tensor": name}


def _plain(value: Any) -> Any:
    """FX's immutable containers as ordinary ones."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def lower(captured: Captured) -> tuple[Graph, Tree]:
    """The graph, and what `forward` returns in terms of its outputs."""
    lowering = _Lowering(captured)
    # The graph holds autocast's casts already.
    with quietly(), torch._C._DisableAutocast():
        for node in captured.graph.nodes:
            try:
                lowering.visit(node)
            except UnsupportedError as error:
                origin = captured.origins.get(node) or next(
                    (captured.origins[user] for user in node.users if user in captured.origins),
                    None,
                )
                message = (
                    f"{getattr(node.target, '__name__', node.name)} cannot be stitched: {error}."
                )
                where = origin.place if origin else (None, None)
                raise CaptureError(message, *where) from None
    for *_, codes in captured.roundings:  # stay in memory, where the Verifier can check them
        value = lowering.value(codes)
        value.order = value.order or contiguous(value.rank)
    for update in captured.updates.values():
        lowering.output(update)
    return lowering.graph, trees.spell(captured.returns, lowering.output)
