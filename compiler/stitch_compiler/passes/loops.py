"""Rolls a Python loop over time steps, which capture unrolled, up again.

Work that each iteration does independently becomes one operation over a new first dimension. A
state that goes through one matmul and an activation in each iteration becomes a recurrent layer.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from stitch_compiler.errors import UnsupportedError, require
from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import Element, put
from stitch_compiler.ir.expr import Expr, Load, Op
from stitch_compiler.ir.graph import Compute, Graph, Matmul, Node, Origin, Recurrence, Value
from stitch_compiler.ir.index import ONE, Index

MIN_ITERATIONS = 8
MAX_DEPTH = 12


class _Stacker:
    """Makes new nodes. Raises `UnsupportedError` where the iterations are not alike."""

    def __init__(self, graph: Graph) -> None:
        self.producers = graph.producers()
        self.nodes: list[Node] = []

    def compute(self, origin: Origin, hint: str, shape: Sequence[Index], element: Element) -> Value:
        out = Value(f"{origin.name}:{hint}", tuple(shape), torch.float32)
        self.nodes.append(Compute.define(out, element, [origin]))
        return out

    def stack(self, values: Sequence[Value], depth: int = 0) -> Value:
        first, nodes = values[0], [self.producers.get(value) for value in values]
        is_alike = all((v.shape, v.dtype) == (first.shape, first.dtype) for v in values)
        require(is_alike and depth < MAX_DEPTH, "the iterations differ")
        shape = (Index.of(len(values)), *first.shape)
        out = Value(f"{first.name}:iterations", shape, first.dtype)
        matmuls = [node for node in nodes if isinstance(node, Matmul) and node.b.rank == 2]
        if len(matmuls) == len(nodes):
            require(len({(node.b, node.transposed) for node in matmuls}) == 1, "weights differ")
            left = self.stack([node.a for node in matmuls], depth + 1)
            self.nodes.append(replace(matmuls[0], a=left, out=out))
            return out
        kernels = [node for node in nodes if isinstance(node, Compute) and not node.whole]
        require(len(kernels) == len(nodes), "the iterations differ")

        def element(at: Sequence[Index]) -> Expr:
            return self._merge([node.element(at[1:]) for node in kernels], at[0], depth)

        self.nodes.append(Compute.define(out, element, kernels[0].origins))
        return out

    def _source(self, load: Load) -> Load:
        """The same element, behind any views."""
        while isinstance(node := self.producers.get(load.value), Compute) and node.is_view:
            behind = node.element(load.at)
            if not isinstance(behind, Load):
                break
            load = behind
        return load

    def _merge(self, parts: Sequence[Expr], iteration: Index, depth: int) -> Expr:
        """One expression that is each of `parts` in its iteration."""
        first = parts[0]
        if all(part is first for part in parts):
            return first
        if isinstance(first, Op):
            forms = {(p.name, p.dtype) if isinstance(p, Op) else None for p in parts}
            require(len(forms) == 1, "the iterations differ")
            operands = zip(*(part.children for part in parts), strict=True)
            return replace(
                first, args=tuple(self._merge(each, iteration, depth) for each in operands)
            )
        loads = [self._source(part) for part in parts if isinstance(part, Load) and not part.picks]
        require(len(loads) == len(parts), "the iterations differ")
        start = loads[0]
        if any(load.value is not start.value for load in loads):
            require(all(load.at == start.at for load in loads), "the iterations differ")
            return self.stack([load.value for load in loads], depth + 1)[[iteration, *start.at]]
        steps = [after - before for before, after in zip(start.at, loads[1].at, strict=True)]

        def at(count: Index | int) -> tuple[Index, ...]:
            return tuple(i + step * count for i, step in zip(start.at, steps, strict=True))

        require(
            all(load.at == at(count) for count, load in enumerate(loads)), "the iterations differ"
        )
        return start.value[at(iteration)]


@dataclass(frozen=True)
class _Iteration:
    """`result = activation(cat(parts) weight' + bias)`."""

    parts: tuple[Value, ...]
    matmul: Matmul
    bias: Value | None
    activation: Any
    node: Compute

    @staticmethod
    def ending_in(node: Node, producers: dict[Value, Node]) -> "_Iteration | None":
        def source(of: Expr, at: tuple[Index, ...]) -> Node | None:
            if isinstance(of, Load) and of.value.rank == 2 and of is of.value[at]:
                return producers.get(of.value)
            return None

        if not (isinstance(node, Compute) and isinstance(node.body, Op) and node.out.rank == 2):
            return None
        if node.body.name not in ("tanh", "relu") or node.out.dtype != torch.float32 or node.whole:
            return None
        before, bias = source(node.body.args[0], node.at), None
        match before:
            case Compute(out, at, Op("add", (total, Load(value) as load)), whole=False) if (
                value.shape == out.shape[1:] and load is value[at[1:]]
            ):
                before, bias = source(total, at), value
        if not (
            isinstance(before, Matmul) and before.transposed and before.out.shape == node.out.shape
        ):
            return None
        joined = producers.get(before.a)
        if not (isinstance(joined, Compute) and joined.parts and joined.parts[0] == 1):
            return None
        parts = joined.parts[1]
        is_plain = len(parts) == 2 and all(part.dtype == torch.float32 for part in parts)
        return _Iteration(parts, before, bias, node.body.name, node) if is_plain else None


def _chains(graph: Graph) -> list[tuple[int, list[_Iteration]]]:
    """Iterations that each take the last one's result, and which of their parts that is."""
    producers, ends = graph.producers(), dict[tuple[object, ...], list[_Iteration]]()
    chains = []
    for iteration in filter(None, (_Iteration.ending_in(node, producers) for node in graph.nodes)):
        for place, part in enumerate(iteration.parts):
            cell = (place, iteration.matmul.b, iteration.bias, iteration.activation)
            chain = ends.pop((*cell, part), [])
            if not chain and part.shape == iteration.node.out.shape:
                chains.append((place, chain))
            chain.append(iteration)
            ends[*cell, iteration.node.out] = chain
    return [(place, chain) for place, chain in chains if len(chain) >= MIN_ITERATIONS]


def _recurrence(
    stacker: _Stacker, place: int, iterations: list[_Iteration]
) -> dict[Node, list[Node]]:
    first, weight = iterations[0], iterations[0].matmul.b
    origin, bias, state = first.matmul.origins[0], first.bias, first.parts[place]
    given = stacker.stack([iteration.parts[1 - place] for iteration in iterations])
    (time, batch, width), hidden = given.shape, state.shape[1]
    starts = (hidden, Index.of(0)) if place == 0 else (Index.of(0), width)

    def columns(hint: str, start: Index, count: Index) -> Value:
        return stacker.compute(
            origin, hint, (hidden, count), lambda at: weight[put(at, 1, at[1] + start)]
        )

    inputs = Value(f"{origin.name}:inputs", (time, batch, hidden), torch.float32)
    own = columns("input_weight", starts[0], width)
    stacker.nodes.append(replace(first.matmul, a=given, b=own, out=inputs))
    zero = expr.constant(0, torch.float32)
    shift = stacker.compute(origin, "bias", (hidden,), lambda at: bias[at] if bias else zero)
    shapes = {"states": (time, batch, ONE, hidden), "last_c": state.shape, "work": state.shape}
    written = [Value(f"{origin.name}:{k}", shape, torch.float32) for k, shape in shapes.items()]
    operands = [inputs, columns("weight", starts[1], hidden), shift, state, state]
    stacker.nodes.append(Recurrence(first.activation, operands, written, (origin,)))

    def result(count: int, node: Compute) -> list[Node]:
        return [
            Compute.define(node.out, lambda at: written[0][[count, at[0], 0, at[1]]], node.origins)
        ]

    new: dict[Node, list[Node]] = {
        iteration.node: result(n, iteration.node) for n, iteration in enumerate(iterations)
    }
    new[first.node] = [*stacker.nodes, *new[first.node]]
    return new


def _is_ready(nodes: Sequence[Node], before: Node, graph: Graph) -> bool:
    """Whether these new nodes read nothing that is made from `before` on."""
    later = {value for node in graph.nodes[graph.nodes.index(before) :] for value in node.writes}
    return not any(later.intersection(node.reads) for node in nodes)


def _unstacked(stacker: _Stacker, node: Compute, dim: int, parts: Sequence[Value]) -> list[Node]:
    whole, size = stacker.stack(parts), parts[0].shape[dim]
    require(whole.dtype == node.out.dtype, "it changes the type")

    def element(at: Sequence[Index]) -> Expr:
        return whole[[at[dim] // size, *put(at, dim, at[dim] % size)]]

    return [*stacker.nodes, Compute.define(node.out, element, node.origins)]


def roll_loops(graph: Graph) -> None:
    for place, iterations in _chains(graph):
        with suppress(UnsupportedError):
            new = _recurrence(stacker := _Stacker(graph), place, iterations)
            if _is_ready(stacker.nodes, iterations[0].node, graph):
                graph.replace(new)
    for node in [*graph.nodes]:
        if isinstance(node, Compute) and node.parts and len(node.parts[1]) >= MIN_ITERATIONS:
            with suppress(UnsupportedError):
                graph.replace({node: _unstacked(_Stacker(graph), node, *node.parts)})
