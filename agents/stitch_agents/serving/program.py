"""Runs one program of a graph, on whichever weights a call brings."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stitch_agents.serving.store import Options, SizesError, Stored, Suited
from stitch_agents.serving.summary import Call
from stitch_compiler.frontends.dynamo import Standalone
from stitch_runtime.dropin import binding_of
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.subclasses import is_wrapper
from stitch_runtime.weights import address


@dataclass
class _Instance:
    """It holds aliases of the weights. So their model can be freed, which drops the instance, and
    until then no other tensor can come to lie at their addresses."""

    module: torch.nn.Module
    addresses: list[object]
    first_weight: weakref.ref[torch.Tensor] | None


def _alias(weight: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(weight, torch.nn.Parameter)
    return torch.nn.Parameter(weight.detach(), False) if is_parameter else weight.detach()


def _addresses(weight: torch.Tensor) -> object:
    if not is_wrapper(weight):
        return address(weight)
    return [_addresses(part) for part in vars(weight).values() if isinstance(part, torch.Tensor)]


class Program:
    def __init__(self, graph: Standalone, options: Options, sizes: Suited) -> None:
        self._graph, self._stored = graph, Stored(graph, options, sizes)
        self._generated: Any = None
        self._refusal: tuple[type[NotCompiledError], str] | None = None
        self._instances: dict[int, _Instance] = {}
        self._locate: Callable[[torch.Tensor], object] | None = None
        self.has_started = False

    def _weights(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return [*map(inputs.__getitem__, self._graph.weights.values())]

    def start(self, inputs: Sequence[Any], arguments: tuple[torch.Tensor, ...]) -> None:
        """Have it compiled and verified on these tensors, unless it has been, without waiting."""
        self._stored.start(self._aliases(self._weights(inputs)), arguments)
        self.has_started = True

    def run(self, inputs: Sequence[Any], arguments: tuple[torch.Tensor, ...], call: Call) -> Any:
        """Raises `NotCompiledError` before anything has been written."""
        weights = self._weights(inputs)
        if self._generated is None and self._refusal is None:
            call.has_compiled = True
            try:
                if not self.has_started:
                    self.start(inputs, arguments)
                self._generated = self._stored.wait()
            except NotCompiledError as error:
                self._refusal = type(error), str(error)
        if self._refusal:
            raise self._refusal[0](self._refusal[1])
        module = self._instance(weights)
        binding = binding_of(module)
        try:
            results = binding.call(module, arguments, {})
        except NotCompiledError as miss:
            try:
                binding.generated.call(arguments, {})
            except NotCompiledError:
                raise SizesError(str(miss)) from None
            raise
        call.operators |= {step["operator"] for step in binding.generated.record.fallbacks.values()}
        return results

    def _aliases(self, weights: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return dict(zip(self._graph.weights, map(_alias, weights), strict=True))

    def _instance(self, weights: list[torch.Tensor]) -> torch.nn.Module:
        """Models of one class, and the layers of a model with graph breaks, share their graphs."""
        key, instances = id(weights[0]) if weights else 0, self._instances
        if self._locate is None:
            self._locate = _addresses if any(map(is_wrapper, weights)) else address
        now = list(map(self._locate, weights))
        if key not in instances:
            watch = weakref.ref(weights[0], lambda _: instances.pop(key, None)) if weights else None
            instances[key] = _Instance(self._generated(self._aliases(weights)).eval(), now, watch)
            binding_of(instances[key].module).trust()
        instance = instances[key]
        if instance.addresses != now:
            changes = zip(self._graph.weights, weights, instance.addresses, now, strict=True)
            for path, weight, old, new in changes:
                if old != new:
                    owner, _, name = path.rpartition(".")
                    setattr(instance.module.get_submodule(owner), name, _alias(weight))
            instance.addresses = now
            binding_of(instance.module).invalidate()
        return instance.module
