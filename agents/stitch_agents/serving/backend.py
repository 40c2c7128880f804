"""The backend of `torch.compile`, which `stitch()` uses too."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stitch_agents.serving.programs import Options, Program
from stitch_agents.serving.summary import Call, Summary
from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.dynamo import Standalone, standalone
from stitch_runtime.binding import check_device
from stitch_runtime.dropin import binding_of
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.weights import address

COMPILED = Summary("torch.compile")
"""Of the graphs that users compile themselves. Each run of one counts as a call."""


def _aliases(graph: Standalone, inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    weights = {path: inputs[position] for path, position in graph.weights.items()}
    return {
        path: torch.nn.Parameter(tensor.detach(), requires_grad=False)
        if isinstance(tensor, torch.nn.Parameter)
        else tensor.detach()
        for path, tensor in weights.items()
    }


class _Graph:
    """Dynamo's guards decide which calls come here. They may bring any weights of the same form."""

    def __init__(self, traced: fx.GraphModule, options: Options, summary: Summary) -> None:
        self._traced, self._options, self._summary = traced, options, summary
        self._graph: Standalone | None = None
        self._refusal: str | None = None
        self._generated: Any = None
        self._instances: dict[int, tuple[torch.nn.Module, list[int], object]] = {}
        self._is_new = True
        try:
            self._graph = standalone(traced)
        except CaptureError as error:
            self._refusal = str(error)

    def __call__(self, *inputs: Any) -> Any:
        with self._summary.counting() as call:
            call.has_compiled |= self._is_new
            call.graphs += 1
            self._is_new = False
            try:
                if self._refusal:
                    raise NotCompiledError(self._refusal)
                if self._graph:
                    return self._run(self._graph, inputs, call)
            except NotCompiledError as miss:
                self._summary.miss(call, str(miss))
            return self._traced(*inputs)

    def _run(self, graph: Standalone, inputs: Sequence[Any], call: Call) -> Any:
        check_device(graph.device)
        with torch.no_grad():
            arguments = graph.call(inputs)
            if self._generated is None:
                call.has_compiled = True
                self._load(graph, inputs, arguments)
            module = self._instance(graph, inputs)
            binding = binding_of(module)
            results = binding.call(module, tuple(arguments), {})
        for step in binding.generated.record.fallbacks.values():
            self._summary.operators[step["operator"]] += 1
        return graph.finish(*inputs, *results)

    def _load(self, graph: Standalone, inputs: Sequence[Any], call: list[torch.Tensor]) -> None:
        try:
            self._generated = Program(graph, self._options).load(_aliases(graph, inputs), call)
        except NotCompiledError as error:
            self._refusal = str(error)
            raise

    def _instance(self, graph: Standalone, inputs: Sequence[Any]) -> torch.nn.Module:
        """One for each set of weights. It holds aliases of them, and goes when they do.

        While it holds their memory, no other tensor can come to lie at their addresses.
        """
        weights = [inputs[position] for position in graph.weights.values()]
        key, instances = id(weights[0]) if weights else 0, self._instances
        now = list(map(address, weights))
        if key not in instances:
            watch = weights and weakref.ref(weights[0], lambda _: instances.pop(key, None))
            instances[key] = self._generated(_aliases(graph, inputs)).eval(), now, watch
        module, known, _ = instances[key]
        if known != now:
            aliases = _aliases(graph, inputs).items()
            for (path, alias), was, new in zip(aliases, known, now, strict=True):
                if was != new:
                    owner, _, name = path.rpartition(".")
                    setattr(module.get_submodule(owner), name, alias)
            known[:] = now
        return module


@dataclass(eq=False)
class Backend:
    options: Options
    summary: Summary

    def __call__(self, traced: fx.GraphModule, _: Sequence[Any]) -> Any:
        return _Graph(traced, self.options, self.summary).__call__


def compile_graph(
    traced: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """The entry point. `options` may have the `out` and the `precision` of `stitch()`."""
    return Backend(Options.of(**options or {}), COMPILED)(traced, inputs)
