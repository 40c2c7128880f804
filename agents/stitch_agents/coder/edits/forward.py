"""The body of `stitch::define` or of a layer's function, and how a reply's statements go into it.

Ids and names here are as the function writes them, so in a layer's they are relative to the layer.
"""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import cached_property

from stitch_agents.coder.edits.program import RefusedError
from stitch_runtime.source.statements import Statement

_DISPOSABLE = ("temp", "prepared", "weight", "view", "find")


def original_name(tensor: Statement) -> str:
    """A tensor in another layout has its name in the original before an @."""
    return (tensor.first_string() or "").partition("@")[0]


class Forward:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = list(statements)
        self.declarations = {s.variable: s for s in statements if s.variable}
        self.steps = {step: s for s in statements for step in s.steps}

    def declared_for(self, statement: Statement) -> list[Statement]:
        """The declarations of the variables that it names, and of those that they name."""
        found: dict[str, Statement] = {}
        waiting = list(statement.words)
        while waiting:
            if (word := waiting.pop()) in self.declarations and word not in found:
                found[word] = self.declarations[word]
                waiting += found[word].words
        return list(found.values())

    @cached_property
    def writers(self) -> dict[Statement, Statement]:
        """For each tensor that the program writes, the first statement that uses it."""
        found: dict[Statement, Statement] = {}
        for statement in (s for s in self.statements if s.calls):
            for tensor in self.declared_for(statement):
                if tensor.role in ("temp", "prepared", "output"):
                    found.setdefault(tensor, statement)
        return found

    def needed_by(self, ids: Iterable[str]) -> list[Statement]:
        """These steps, their declarations, and the preparations of their weights, in order."""
        return self._closure([self.steps[step] for step in ids])

    def _closure(self, waiting: list[Statement]) -> list[Statement]:
        found: set[Statement] = set()
        while waiting:
            if (statement := waiting.pop()) not in found:
                found.add(statement)
                waiting += self.declared_for(statement)
                if statement.role == "prepared" and statement in self.writers:
                    waiting.append(self.writers[statement])
        return [statement for statement in self.statements if statement in found]

    def _check(self, ids: Collection[str], new: Sequence[Statement], kept: Container[str]) -> None:
        for statement in (statement for statement in new if statement.bare not in kept):
            for step, method in statement.calls.items():
                if method == "external":
                    raise RefusedError("A reply cannot hand an operator to PyTorch: no p.external.")
                if step in self.steps and step not in ids:
                    raise RefusedError(f"The step {step} is outside this task. Leave it alone.")
        steps = [step for statement in new for step in statement.steps]
        if len(set(steps)) < len(steps):
            raise RefusedError("Each step needs an id of its own.")

    def handing_on(self, ids: Iterable[str]) -> list[Statement]:
        """The `return`, if it names a result of these steps."""
        steps = [self.steps[step] for step in ids]
        returns = filter(_is_return, self.statements)
        return [
            s for s in returns if any(self.writers.get(t) in steps for t in self.declared_for(s))
        ]

    def _in_time(self, new: Statement, place: Statement, targets: Sequence[Statement]) -> Statement:
        """Where a new statement goes: at `place`, unless its result is needed before that."""
        results = {t for t in self.declared_for(new) if self.writers.get(t) in targets}
        position = self.statements.index
        home = max((self.writers[t] for t in results), key=position, default=place)
        between = (s for s in self.statements[position(home) : position(place)] if s not in targets)
        is_late = any(
            "return" in s.words or (not s.variable and results.intersection(self.declared_for(s)))
            for s in between
        )
        return home if is_late else place

    def replaced(self, ids: Collection[str], given: Sequence[Statement]) -> "Forward":
        """With `given` in place of these steps. What it repeats of the rest changes nothing."""
        targets = [s for s in self.statements if any(step in ids for step in s.steps)]
        ids = {step for statement in targets for step in statement.steps}
        others = {s.bare for s in self.statements if s not in targets}
        kept = {s.bare: s for s in targets if "external" in s.calls.values()}
        new = [kept.get(s.bare) or _indented(s) for s in given if s.code and s.bare not in others]
        self._check(ids, new, kept)

        # A tensor, a preparation or a `return` that is there already is changed where it stands.
        def key(statement: Statement) -> object:
            return _is_return(statement) or statement.variable or tuple(statement.calls.items())

        standing = {key(s): s for s in self.statements if s not in targets and key(s)}
        blocks = {standing[key(s)]: [s] for s in new if key(s) in standing}
        new = [s for s in new if key(s) not in standing]
        # Steps that were fused must wait for all that the last of them read.
        is_one_for_one = ids <= {step for s in new for step in s.steps}
        blocks |= {target: [] for target in targets}
        place = targets[-1]
        for statement in reversed(new):
            if is_one_for_one:
                place = next((self.steps[step] for step in statement.steps if step in ids), place)
            else:
                place = self._in_time(statement, place, targets)
            blocks[place].insert(0, statement)
        for old, block in blocks.items():
            if block and block[0] is not old:
                block[0] = Statement(old.lead + block[0].text[len(block[0].lead) :])
        return Forward([s for old in self.statements for s in blocks.get(old, [old])])._in_order()

    def _in_order(self) -> "Forward":
        """With each declaration before its first use."""
        ordered: dict[int, Statement] = {}

        def add(statement: Statement, within: frozenset[str]) -> None:
            for word in sorted(statement.words & self.declarations.keys() - within):
                if word != statement.variable and id(self.declarations[word]) not in ordered:
                    add(self.declarations[word], within | {word})
            ordered.setdefault(id(statement), statement)

        for statement in self.statements:
            add(statement, frozenset())
        return Forward(list(ordered.values()))

    def _unused(self) -> set[str]:
        """A loop over layers, or a `return`, uses tensors as a step does."""
        users = [s for s in self.statements if s.steps or not (s.calls or s.variable)]
        used = {statement.variable for statement in self._closure(users)}
        return {name for name in self.declarations if name not in used}

    def without_orphans(self, before: "Forward", is_returned: Callable[[str], bool]) -> "Forward":
        """Without the tensors and preparations that only the replaced steps had a use for.

        The wrapper may return a tensor that no step reads.
        """
        spare = {
            name
            for name in self._unused() - before._unused()
            if self.declarations[name].role in _DISPOSABLE
            and not is_returned(self.declarations[name].first_string() or "")
        }
        # Whatever is left must still find its variables.
        staying = [s for s in self.statements if not s.calls and s.variable not in spare]
        spare -= {d.variable for s in staying for d in self.declared_for(s)}
        kept: list[Statement] = []
        heading = ""
        for statement in self.statements:
            if statement.variable in spare or (not statement.steps and statement.words & spare):
                heading = statement.lead if statement.lead.strip() else heading
                continue
            is_bare = heading and not statement.lead.strip()
            kept.append(Statement(heading + statement.text.lstrip()) if is_bare else statement)
            heading = ""
        return Forward(kept)


def _is_return(statement: Statement) -> bool:
    return statement.code.split()[:1] == ["return"]


def _indented(statement: Statement) -> Statement:
    return Statement(f"\n  {statement.text.strip()}")
