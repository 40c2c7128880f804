"""Finds the other places where a function has the same sequence of steps, and restates an edit.

Like layers are one function already. This serves the rest: two like blocks, or those between
which something else comes.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from stitch_agents.coder.edits.forward import Forward
from stitch_runtime.source.statements import Statement

_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|\.\s*\w+|\w+|\S', re.DOTALL)
_ACTIVATIONS = {".input", ".temp", ".output"}
_OWN_ROLES = ("temp", "prepared", "view")


def _tokens(statement: Statement) -> list[str]:
    return [token for token in _TOKEN.findall(statement.text) if token[:2] not in ("//", "/*")]


class _Match:
    """What each variable and string of one sequence is in another."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._variables: dict[str, str] = {}
        self._strings: dict[tuple[bool, str], str] = {}
        """By whether it is in a step, since a step and a tensor may have one name."""

    def _pair(self, one: str, other: str) -> bool:
        if one in self._variables:
            return self._variables[one] == other
        if other in self._variables.values() or other not in self._forward.declarations:
            return False
        self._variables[one] = other
        ours, theirs = self._forward.declarations[one], self._forward.declarations[other]
        if not self.unify(ours, theirs):
            return False
        writers = [self._forward.writers.get(tensor) for tensor in (ours, theirs)]
        return ours.role != "prepared" or bool(
            writers[0] and writers[1] and self.unify(writers[0], writers[1])
        )

    def unify(self, one: Statement, other: Statement) -> bool:
        """Whether they have the same launcher, types, sizes and layouts, and tensors that match."""
        ours, theirs = _tokens(one), _tokens(other)
        if len(ours) != len(theirs) or "external" in one.calls.values():  # it names no operator
            return False
        for a, b in zip(ours, theirs, strict=True):
            if a[0] == b[0] == '"':
                self._strings.setdefault((bool(one.calls), a), b)
            elif a in self._forward.declarations:
                if not self._pair(a, b):
                    return False
            elif a != b and not {a, b} <= _ACTIVATIONS:
                return False
        return True

    def restated(self, new: Sequence[Statement], number: int) -> list[Statement] | None:
        """None if they use a tensor that has no counterpart here. New names get the number."""
        declared, names = self._forward.declarations, dict(self._variables)
        for statement in new:
            if (name := statement.variable) in self._variables:
                if declared[name].role != declared[names[name]].role:
                    return None
            elif name:
                names[name] = f"{name}_{number}"
                is_foreign = statement.role and statement.role not in _OWN_ROLES
                if is_foreign or name in declared or names[name] in declared:
                    return None
        if any(statement.words & declared.keys() - names.keys() for statement in new):
            return None

        def renamed(statement: Statement) -> Statement:
            def token(found: re.Match[str]) -> str:
                text = found[0]
                is_name = text[1:-1] in (statement.first_string(), *statement.calls)
                own = f'{text[:-1]}:{number}"' if text[0] == '"' and is_name else text
                return self._strings.get((bool(statement.calls), text), names.get(text, own))

            return Statement(_TOKEN.sub(token, statement.text))

        return [*map(renamed, new)]


def elsewhere(
    forward: Forward, ids: Collection[str], given: Sequence[Statement]
) -> Iterator[tuple[list[str], list[Statement]]]:
    """For each other sequence like that of these steps: its ids, and `given` as it is there."""
    steps = [statement for statement in forward.statements if statement.steps]
    places = [n for n, statement in enumerate(steps) if any(s in ids for s in statement.steps)]
    present = {s.bare for s in forward.statements} - {steps[n].bare for n in places}
    new, taken = [s for s in given if s.code and s.bare not in present], set(places)
    if [s.bare for s in new] == [steps[n].bare for n in places]:
        return
    for shift in range(-places[0], len(steps) - places[-1]):
        match, there = _Match(forward), [n + shift for n in places]
        is_like = all(match.unify(steps[n], steps[n + shift]) for n in places)
        restated = match.restated(new, len(taken) // len(places) + 1) if is_like else None
        if restated is not None and taken.isdisjoint(there):
            taken.update(there)
            yield [step for n in there for step in steps[n].steps], restated
