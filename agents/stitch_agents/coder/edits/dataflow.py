"""Finds, without a build, the tensors that a function reads and never wrote.

Where the text does not tell what a step does with a tensor, the step is taken to write it. So
this can miss a fault, which the Verifier then finds, and does not invent one.
"""

import re
from collections.abc import Iterable, Mapping

from stitch_agents.coder.edits.forward import Forward
from stitch_runtime.source.definitions import Definition, Piece
from stitch_runtime.source.statements import Statement
from stitch_runtime.source.steps import arguments_at

Signatures = Mapping[str, list[str]]
"""For each launcher, "In" or "Out" for each of its tensors."""

_ONE_CALL = re.compile(r"\w+\.(step|prepare|external)\s*\(")
_ALIAS = re.compile(r"[^=]*=\s*(?:\w+\.view[^,]*,\s*(\w+)\s*,.*|(\w+)\s*;)", re.DOTALL)


def signatures(pieces: Iterable[Definition]) -> Signatures:
    heads = ((piece.name, piece.code.partition("{")[0]) for piece in pieces)
    return {name: re.findall(r"\b(InOut|In|Out)\s*<", head) for name, head in heads if name}


def _written_by(step: Statement, launchers: Signatures) -> frozenset[str]:
    if not (call := _ONE_CALL.match(step.code)):
        return step.words
    spans = arguments_at(step.code, call.end(), len(step.code))[0]
    match [step.code[start:end].strip() for start, end in spans[2:]]:
        case [reads, results] | [_, reads, results] if reads[:1] == results[:1] == "{":
            written = [results]
        case [launcher, *tensors] if len(kinds := launchers.get(launcher, ())) == len(tensors):
            written = [tensor for tensor, kind in zip(tensors, kinds, strict=True) if kind != "In"]
        case [operation, _, _, out, *_] if operation.endswith("}"):
            written = [out]
        case _:
            return step.words
    return Piece(" ".join(written)).words


def unwritten(forward: Forward, launchers: Signatures) -> dict[str, str]:
    """What is wrong with each such tensor, by its variable."""
    owners: dict[str, str] = {}
    for name, declaration in forward.declarations.items():
        alias = _ALIAS.fullmatch(declaration.code)
        if declaration.role in ("temp", "prepared", "output"):
            owners[name] = name
        elif alias and (owner := owners.get(alias[1] or alias[2])):
            owners[name] = owner
    found, written = dict[str, str](), set[str]()
    users = (s for s in forward.statements if s.variable not in owners)
    for user in sorted(users, key=lambda s: "prepare" not in s.calls.values()):
        writes = _written_by(user, launchers) if user.calls else frozenset()
        who = next((f"The step {step}" for step in user.calls), f"`{user.code[:60]}`")
        for name in sorted((user.words - writes) & owners.keys()):
            if owners[name] not in written:
                found.setdefault(owners[name], f"{who} reads {name}, which no earlier step writes.")
        written |= {owners[name] for name in user.words & owners.keys()}
    for name in sorted({*owners.values()} - written):
        if forward.declarations[name].role == "output":
            found[name] = f"No step writes the output {name}."
    return found
