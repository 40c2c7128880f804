"""The original's operators and the GPU, as a worker described them."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Operator:
    call: str
    """Such as `linear(x, fc.weight, fc.bias)`."""
    type: str
    """Such as `float32[batch, 64]`."""
    reads: list[str]
    place: str
    is_pointwise: bool = False
    moves_only: bool = False
    """Whether it is a view or a copy."""


def operator_names(lines: Iterable[str]) -> list[str]:
    found = (re.search(r"= (\w+)\(", line) for line in lines)
    return list(dict.fromkeys(name[1] for name in found if name))


@dataclass(frozen=True)
class Graph:
    name: str = ""
    wrapper: str = ""
    """The module's class, and the file name of its generated module."""
    card: str = ""
    tensors: dict[str, str] = field(default_factory=dict)
    """The types of inputs and weights."""
    operators: dict[str, Operator] = field(default_factory=dict)
    """By the name of their result, in order. Empty if the module cannot be captured."""
    draws: list[str] = field(default_factory=list)
    """The random ones, which only PyTorch can repeat."""
    tf32: list[str] = field(default_factory=list)
    """Those of `matmuls` and `convolutions` that PyTorch's flags allow in TF32."""

    @property
    def types(self) -> set[str]:
        """The element types of the operators' results."""
        return {
            name for each in self.operators.values() for name in re.findall(r"(\w+)\[", each.type)
        }

    @property
    def in_tf32(self) -> list[str]:
        """Those of `tf32` that it has."""
        has_convolution = any(each.call.startswith("conv") for each in self.operators.values())
        return [kind for kind in self.tf32 if kind == "matmuls" or has_convolution]

    def _named(self, line: str) -> Operator | None:
        return self.operators.get(line.partition(":")[0])

    def are_pointwise(self, lines: Sequence[str]) -> bool:
        """Of lines that `behind` gave."""
        named = [*map(self._named, lines)]
        return bool(named) and all(operator and operator.is_pointwise for operator in named)

    def shortened(self, lines: Sequence[str], count: int) -> list[str]:
        """The `count` most telling of those lines: dozens can make one attention's mask."""

        def weight(line: str) -> tuple[bool, ...]:
            each = self._named(line)
            return (
                (not each.moves_only, "float" in each.type, not each.is_pointwise) if each else ()
            )

        kept = set(sorted(lines, key=weight)[-count:])
        return [line for line in lines if line in kept]

    def behind(self, results: Iterable[str], known: Container[str]) -> tuple[str, ...]:
        """The operators that make these results from `known` tensors, a line for each."""
        found: set[str] = set()
        waiting = list(results)
        while waiting:
            if (name := waiting.pop()) in self.operators and name not in found:
                found.add(name)
                waiting += (read for read in self.operators[name].reads if read not in known)
        return tuple(
            f"{name}: {operator.type} = {operator.call}  # {operator.place}"
            for name, operator in self.operators.items()
            if name in found
        )
