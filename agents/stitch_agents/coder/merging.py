"""A three-way merge of `.cu` files: carries edits of one generated program over to the next.

It merges whole definitions, and whole statements of the forward pass, by their names. A merge by
lines would pair up the like lines of different kernels, and would take each step's new line
number for a conflict. An edit is carried if nothing that it changes or uses is generated otherwise
than before. Edits that need one another are carried together or not at all.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import unified_diff

from stitch_runtime.record import STAMP
from stitch_runtime.source.definitions import Piece, definitions
from stitch_runtime.source.statements import body_of, states_steps

_STAMP_LINE = re.compile(rf"\n?^{re.escape(STAMP)}\w*$\n?", re.MULTILINE)
_SUPPORT = re.compile(r"\bstitch_[0-9a-f]{8}/")
_SOURCE = re.compile(r'"[^"\n]*\.py:\d+"')

Key = tuple[str, str, int]
"""The function that a statement is in, or "". Then a name, and how many had that name before."""
Pieces = dict[Key, Piece]


@dataclass(frozen=True)
class Merged:
    text: str
    kept: tuple[str, ...]
    """The names of the edited definitions and steps that were carried."""
    rest: str
    """The edits that were not, as a unified diff."""


def _named(text: str) -> Iterator[tuple[str, str, Piece]]:
    for definition in definitions(text):
        name = definition.name or definition.bare
        if not states_steps(definition):
            yield "", name, definition
            continue
        head, statements, tail = body_of(definition)
        yield "", name, Piece(head)
        for statement in statements:
            other = _SOURCE.sub("", statement.bare)
            yield name, statement.variable or " ".join(statement.calls) or other, statement
        yield name, "}", Piece(tail)


def _pieces(text: str) -> Pieces:
    found, seen = Pieces(), Counter[tuple[str, str]]()
    for scope, name, piece in _named(text):
        found[scope, name, seen[scope, name]] = piece
        seen[scope, name] += 1
    return found


def _body(piece: Piece | None) -> str | None:
    return piece.text[len(piece.lead) :] if piece else None


def _code(piece: Piece | None) -> str | None:
    """Without comments and strings, which hold line numbers."""
    return re.sub(r"\s", "", piece.code) if piece else None


def _uses(key: Key, *versions: Pieces) -> set[Key]:
    """The variables and definitions that it names, and the definitions that those name."""
    found = set[Key]()
    for pieces in versions:
        reached = [key] * (key in pieces)
        for user in reached:
            names = ((scope, word, 0) for word in pieces[user].words for scope in {"", user[0]})
            reached += [name for name in names if name in pieces and name not in reached]
        found.update(reached)
    return found - {key}


def _carriable(base: Pieces, mine: Pieces, new: Pieces) -> set[Key]:
    """Of the pieces whose code was changed, added or deleted."""
    edited = {key for key in base | mine if _body(base.get(key)) != _body(mine.get(key))}
    changed = {key for key in base | new if _code(base.get(key)) != _code(new.get(key))}
    uses = {key: _uses(key, base, mine) for key in edited}
    added = {key for key in edited - base.keys() if not key[0]}

    def is_orphan(key: Key) -> bool:
        """A new definition stays while any of its users does."""
        users = {user for user in edited if key in uses[user]}
        return bool(users & lost) and (key not in added or users <= lost)

    # A statement also depends on the head of its function.
    lost = {key for key in edited if changed & {key, ("", key[0], 0), *uses[key]}}
    while more := {key for key in edited - lost if uses[key] & lost or is_orphan(key)}:
        lost |= more
    return edited - lost


def _applied(base: Pieces, mine: Pieces, target: Pieces, edits: set[Key]) -> str:
    """`target` with these edits, and with the user's comments before each of its pieces."""
    sources = {
        old: now
        for key in base.keys() & target.keys()
        for old, now in zip(*(_SOURCE.findall(v[key].text) for v in (base, target)), strict=False)
    }

    def renumbered(text: str) -> str:
        return _SOURCE.sub(lambda found: sources.get(found[0], found[0]), text)

    before, waiting = dict[Key, str](), ""
    for key, piece in mine.items():
        if key in target:
            before[key], waiting = waiting, ""
        elif key in edits:
            waiting += renumbered(piece.text)
    parts = []
    for key, piece in target.items():
        own, old = mine.get(key), base.get(key)
        lead = own.lead if own and old and own.lead != old.lead else piece.lead
        parts.append(before.get(key, ""))
        if key not in edits:
            parts.append(f"{lead}{_body(piece)}")
        elif own:
            parts.append(renumbered(f"{lead}{_body(own)}"))
    return "".join(parts) + waiting


def diff(generated: str, edited: str, name: str) -> str:
    old, new = (text.rstrip("\n").split("\n") for text in (generated, edited))
    found = unified_diff(old, new, f"{name}, as generated", f"{name}, as edited", lineterm="")
    return "".join(f"{line}\n" for line in found).encode(errors="replace").decode()


def merge(base: str, mine: str, new: str, name: str) -> Merged:
    """`mine` is `base` with edits. `new` was generated in place of `base`."""
    support, stamp = _SUPPORT.search(new), _STAMP_LINE.search(new)
    base, mine, new = (
        _SUPPORT.sub(support[0] if support else r"\g<0>", _STAMP_LINE.sub("", text))
        for text in (base, mine, new)
    )
    old, own, now = map(_pieces, (base, mine, new))
    edits = _carriable(old, own, now)
    # What the same merge does not give back from `base` is the rest, so nothing is lost unseen.
    staying = {k: p if k in now or k in edits else old.get(k, p) for k, p in own.items()}
    text = _applied(old, own, now, edits)
    rest = diff(_applied(old, staying, old, edits), mine, name)
    if new == base:  # then even a new order of the steps can stay
        text, rest = mine, ""
    kept = (key[1] for key in own if key in edits and key[1].isidentifier())
    return Merged(text + (stamp[0] if stamp else ""), tuple(dict.fromkeys(kept)), rest)
