"""Turns the functional graph's new value for a buffer or an argument into stores in place.

Each store makes a version of the state. Until the last pass a version is a tensor of its own, so
the passes between need not know that one overwrites another. `order_stores` then puts all versions
in the state's memory, and gives a copy to whatever still reads one that is overwritten.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

import torch

from stitch_compiler.ir import expr
from stitch_compiler.ir.builders import fold
from stitch_compiler.ir.contractions import contractions
from stitch_compiler.ir.expr import Const, Expr, IndexValue, Load, Op, Store, apply, compare, where
from stitch_compiler.ir.graph import (
    Alias,
    Compute,
    Graph,
    Node,
    Scatter,
    Value,
    contiguous,
    dense_strides,
    loop,
    same_strides,
)
from stitch_compiler.ir.index import ZERO, Index, Var, flatten, recombine


class _Stores:
    def __init__(self, graph: Graph) -> None:
        self._makers = {node.out: node for node in graph.nodes if isinstance(node, Compute)}
        self._users = graph.users()
        self._loops: dict[tuple[int, Index], Index] = {}
        self._last_writes: dict[Expr, Value] = {}
        self.new: dict[Node, list[Node]] = {}

    def _unreshaped(self, value: Value) -> Value:
        while (node := self._makers.get(value)) and node.is_view and isinstance(node.body, Load):
            source = node.body.value
            place = recombine(flatten(node.body.at, source.shape))
            if source.numel != value.numel or place != flatten(node.at, value.shape):
                break
            value = source
        return value

    def _behind_views(self, load: Expr) -> Expr:
        while isinstance(load, Load) and (node := self._makers.get(load.value)) and node.is_view:
            load = node.element(load.at)
        return load

    def _narrowed(self, outer: Scatter) -> Scatter:
        """A write through a view is captured as one to the view, and then of the whole view."""
        part = outer.value
        if outer.target.picks or not isinstance(part, Load):
            return outer
        node = self._makers.get(part.value)
        if not (node and node.scatter) or node.out.dtype != outer.target.value.dtype:
            return outer
        inner = self._narrowed(node.scatter)
        view = inner.target
        is_same = self._behind_views(view.value[part.at]) is self._behind_views(outer.target)
        if not is_same or any(part.at[dim] == 0 for dim in view.picked):
            return outer
        moved = {var: i for own, i in zip(part.at, view.at, strict=True) for var in own.variables}
        picks = zip(view.picked, view.picks, strict=True)
        picked = {var: pick for dim, pick in picks for var in part.at[dim].variables}

        def position(index: Index) -> Index | Expr:
            start = index.substitute(moved)
            for var in index.variables & picked.keys():
                step = index.step(var) or ZERO
                scaled = picked[var] if step == 1 else picked[var] * expr.number(step)
                return scaled if start == 0 else scaled + expr.number(start)
            return start

        return replace(inner, target=outer.target.value.pick([*map(position, outer.target.at)]))

    def scatters(self, state: Value, new: Value) -> list[tuple[Compute, Scatter]] | None:
        """Those that lead from the state to its new value, if nothing else changes it."""
        found = []
        is_contiguous = same_strides(
            state.shape, state.strides, dense_strides(state.shape, contiguous(state.rank))
        )
        while (value := self._unreshaped(new)) is not state:
            node = self._makers.get(value)
            if not (node and node.scatter and (is_contiguous or value.shape == state.shape)):
                return None
            if value.hint and value.shape == new.shape:  # so that the Verifier checks it
                value.name = f"{new.name}@stored"
            found.append((node, self._narrowed(node.scatter)))
            new = node.scatter.target.value
        return found[::-1]

    def _is_range(self, position: Expr, write: Var) -> bool:
        """Whether it is the number of the write, plus what all writes share."""
        match position:
            case IndexValue(index):
                return index.step(write) == 1
            case Op("add", terms, torch.int64):
                varying = [term for term in terms if write in term.variables]
                return len(varying) == 1 and self._is_range(varying[0], write)
            case Load(value, at, torch.int64, picks=()) if value in self._makers:
                return self._is_range(self._makers[value].element(at), write)
        return False

    def _differs(self, position: Expr, write: Var) -> bool:
        """Whether no two writes can have the same. Of wrapped ones, -1 and size - 1 are one."""
        match position:
            case Op("checked", (given, _)):
                return self._is_range(given, write)
            case Op("wrapped", (given, Const(size))) if Index.of(write).is_below(int(size)):
                return self._is_range(given, write)
            case Op("wrapped", (given, IndexValue(size))) if Index.of(write).is_below(size):
                return self._is_range(given, write)
        return False

    def _is_last(self, node: Compute, scatter: Scatter) -> Expr | None:
        """Of several writes to one element the last one counts, as in PyTorch on a CPU."""
        write, picks = scatter.write.atom, scatter.target.picks
        if not isinstance(write, Var) or any(self._differs(pick, write) for pick in picks):
            return None
        others = {var for pick in picks for var in pick.variables} - {write}
        own = [*sorted(others, key=lambda var: var.serial), write]
        # With the same loops for every store, equal positions share one tensor.
        *at, other = (
            self._loops.setdefault((place, var.extent), loop("j", var.extent))
            for place, var in enumerate([*own, write])
        )
        renamed = dict(zip(own, at, strict=True))
        tests = (
            compare("eq", *(expr.substitute(pick, renamed | {write: j}) for j in (at[-1], other)))
            for pick in picks
        )
        hits = where(reduce(partial(apply, "logical_and"), tests), expr.number(other), -1)
        body = compare("eq", fold("max", [other], hits), expr.number(at[-1]))
        if body not in self._last_writes:
            shape = tuple(var.extent for var in own)
            out = Value(f"{node.origins[0].name}:is_last", shape, torch.bool)
            self.new[node] = [Compute(out, tuple(at), body, node.origins, whole=True), node]
            self._last_writes[body] = out
        return self._last_writes[body][map(Index.of, own)]

    def _readers(self, value: Value) -> Iterator[Compute]:
        for user in self._users[value]:
            if isinstance(user, Compute):
                yield from self._readers(user.out) if user.is_view else [user]

    def store(self, node: Compute, scatter: Scatter, state: Value) -> None:
        # Fused, a small read such as that of `cache[i] += x` could slip past the store.
        for reader in self._readers(self._unreshaped(scatter.target.value)):
            reader.whole |= reader.out.numel.example < state.numel.example
        target, out = scatter.target, node.out
        node.body = Store(scatter.value, target.picked, target.picks, self._is_last(node, scatter))
        node.at, node.whole, node.lead = target.at, True, node.origins[0]
        out.role = "state"
        out.order = state.order if out.shape == state.shape else contiguous(out.rank)


def make_stores(graph: Graph) -> None:
    stores, makers = _Stores(graph), graph.producers()
    waiting: dict[Node, tuple[Compute, Scatter, Value]] = {}
    for state, output in graph.updates.items():
        copy = makers[output]
        assert isinstance(copy, Compute)
        if (scatters := stores.scatters(state, copy.reads[0])) is not None:
            waiting |= {node: (node, scatter, state) for node, scatter in scatters}
            graph.versions[state] = [node.out for node, _ in scatters]
        else:
            name = output.name.replace("@out", "@stored")
            graph.versions[state] = [Value(name, state.shape, state.dtype, "state", state.order)]
            stores.new[copy] = [copy, replace(copy, out=graph.versions[state][0], whole=True)]
    for node in filter(waiting.__contains__, graph.nodes):
        stores.store(*waiting[node])
    graph.replace(stores.new)


def _root(value: Value) -> Value:
    while value.alias:
        value = value.alias.base
    return value


def _update_in_place(node: Node, old: Value) -> None:
    """Have a store read its own result's memory, if it reads each element just to replace it.

    A GEMM may run its epilogue twice for an element, and a reduction reads other threads' elements.
    """
    if isinstance(node, Compute) and not (isinstance(node.body, Store) or contractions(node.body)):
        own = old[node.at]
        if not any(own in expr.loads(part) for part in expr.reductions(node.body)):
            body = expr.swap(node.body, own, node.out[node.at])
            if all(_root(load.value) is not old for load in expr.loads(body)):
                node.body = body


def order_stores(graph: Graph) -> None:
    makers = graph.producers()
    places = {node: place for place, node in enumerate(graph.nodes)}
    for state, versions in graph.versions.items():
        if len(versions) == 1:
            _update_in_place(makers[versions[0]], state)
    last_reads = {_root(value): places[node] for node in graph.nodes for value in node.reads}
    copies: dict[Node | None, list[Node]] = {}

    def stored(value: Value, following: Value) -> Value:
        """What takes its place in the state's memory, which is itself unless it is read later."""
        if last_reads.get(value, -1) < places[makers[following]]:
            return value
        maker, in_place = makers.get(value), replace(value)
        value.name, value.role = f"{value.name}:before", "temp"
        if maker is None:
            graph.inputs[graph.inputs.index(value)] = in_place
        else:
            assert isinstance(maker, Compute)
            maker.out = in_place
        copies.setdefault(maker, []).append(Compute.copy(in_place, value))
        return in_place

    for state, versions in graph.versions.items():
        if versions:
            first, *rest = [stored(*pair) for pair in pairwise([state, *versions])] + versions[-1:]
            first.role = "state"
            for version in rest:
                version.alias = Alias(first, version.strides, ZERO)
    graph.replace({node: [node, *after] for node, after in copies.items() if node})
    graph.nodes[:0] = copies.get(None, [])
