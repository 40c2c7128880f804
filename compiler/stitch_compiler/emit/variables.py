"""Names the variables of the forward pass as the Python does, as briefly as tells them apart."""

import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from stitch_compiler.ir.graph import Origin, Value
from stitch_compiler.plan import Plan

_ASSIGNMENT = re.compile(r"\s*(\w+)\s*[-+*/]?=(?!=)")
_MAX_REUSES = 3
"""Of a Python variable in one function. Beyond that, `x_17` says less than a submodule's path."""
_VAGUE = ("_", "out", "output", "outputs", "result", "ret", "tmp")
_LONG_WORD = 20


def _module(origin: Origin) -> str:
    return origin.scopes[-1].path if origin.scopes else ""


def _assigned(origin: Origin, later: Iterable[Origin]) -> str | None:
    """The Python variable that takes this operator's result."""
    for other in later:
        if (other.file, other.line) != (origin.file, origin.line):
            break
        if not other.moves_only:
            return None
    found = _ASSIGNMENT.match(linecache.getline(origin.file, origin.line))
    return found[1] if found else None


class Variables:
    def __init__(self, plan: Plan) -> None:
        self._origins = list(plan.captured.origins.values())
        self._ranks = {origin.name: rank for rank, origin in enumerate(self._origins)}
        self._steps = {value: step for step in plan.steps for value in step.node.writes}

    def _described(self, value: Value) -> tuple[str | None, str]:
        """Its Python variable, if it has one, and the path that best says what it is."""
        name = path = value.name
        if name not in self._ranks:
            return None, name
        step = None if value.alias else self._steps.get(value)
        working = [origin.name for origin in step.origins if not origin.moves_only] if step else []
        for rank in (self._ranks[each] for each in (name, *working[-1:]) if each in self._ranks):
            origin, later = self._origins[rank], self._origins[rank + 1 : rank + 9]
            if re.fullmatch(rf"{re.escape(_module(origin))}(_\d+)?", origin.name):
                return None, origin.name
            if (variable := _assigned(origin, later)) and variable not in _VAGUE:
                return variable, name
            is_result = not later or origin.scopes != later[0].scopes[: len(origin.scopes)]
            if is_result and not _module(origin)[-1:].isdigit():
                path = _module(origin) or path
        return "mask" if value.dtype == torch.bool else None, path

    def python_name(self, value: Value) -> str | None:
        return self._described(value)[0]

    def wanted(
        self, values: Sequence[Value], relative: Callable[[str], str] = lambda path: path
    ) -> dict[Value, str]:
        """For the tensors of one function. `relative` takes off what all their paths share."""
        described = {value: self._described(value) for value in values}
        reuses = Counter(variable for variable, _ in described.values())
        wanted = {
            value: variable
            for value, (variable, _) in described.items()
            if variable and reuses[variable] <= _MAX_REUSES
        }
        paths = {
            value: tuple(re.split("[.:@]", relative(path)))
            for value, (_, path) in described.items()
            if value not in wanted
        }
        endings = Counter(path[start:] for path in paths.values() for start in range(len(path)))
        for value, path in paths.items():
            # "weight", "packed" or "mul" says little without its owner.
            has_owner = value.name not in self._ranks or path[-1].startswith(self._operator(value))
            least = 2 if has_owner and len("".join(path[-2:-1])) < _LONG_WORD else 1
            tails = (path[-count:] for count in range(least, len(path)))
            unique = (tail for tail in tails if endings[tail] == 1 and not tail[0].isdigit())
            tail = next(unique, path)
            is_ambiguous = value.role == "prepared" and endings[tail] > 1  # "fc:bias" and "fc.bias"
            wanted[value] = "_".join(tail) + "_prepared" * is_ambiguous
        return wanted

    def _operator(self, value: Value) -> str:
        return self._origins[self._ranks[value.name]].operator
