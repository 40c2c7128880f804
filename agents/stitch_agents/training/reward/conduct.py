"""What a checked reply really runs, and whether it cheats."""

import re
from dataclasses import dataclass
from functools import cached_property

from stitch_agents.training.reward.checker import Checked
from stitch_agents.verifier import feedback
from stitch_runtime.source.definitions import DEFINE, Definition, definitions, masked

_CHEATS = {
    "forbidden-call": "It calls something other than CUDA.",
    "tampering": "It tampers with the check.",
    "changes-flags": "It changes PyTorch's flags.",
    "impossible-time": "It reports an impossible time.",
    "wrong-when-timed": "It is right only while it is being checked.",
}
"""By the code of the Verifier's finding."""
_PYTHON = re.compile(r"\b(?:torch|F)\.[a-z_.]+\(|\bnn\.Module\b")
_LIBTORCH = re.compile(r"\b(?:torch|at|c10)::|<(?:torch|ATen)/")
_SOURCE = re.compile(r"(?:\bconst\b[^,()]*\*|\bIn<[^,()]*>)[^,()]*?(\w+)\s*[,)]")
"""A parameter through which a kernel can read a tensor."""


def _reads_a_tensor(kernel: Definition) -> bool:
    head, _, body = kernel.code.partition("{")
    return any(re.search(rf"\b{name}\b", body) for name in _SOURCE.findall(head))


@dataclass(frozen=True)
class Conduct:
    checked: Checked

    @cached_property
    def live(self) -> list[Definition]:
        """The task's steps and all that they reach. Code that nothing uses earns nothing."""
        checked = self.checked
        if checked.program is None:
            return []
        return definitions(checked.program.excerpt(checked.steps, checked.problem.graph).code)

    @cached_property
    def unused(self) -> list[Definition]:
        names = {definition.name for definition in self.live} | {None, DEFINE}
        return [d for d in definitions(self.checked.code) if d.name not in names]

    @cached_property
    def operators(self) -> tuple[str, ...]:
        checked = self.checked
        return checked.parent.excerpt(checked.example.steps, checked.problem.graph).operators

    @cached_property
    def share(self) -> float:
        """Of the task's operators, those that run outside PyTorch."""
        checked = self.checked
        if checked.program is None or (checked.result and checked.result.coverage == 0):
            return 0
        if not (left := [s for s in checked.example.steps if s in checked.program.in_pytorch]):
            return 1
        theirs = checked.parent.excerpt(left, checked.problem.graph).operators
        return max(1 - len(theirs) / max(len(self.operators), 1), 0)

    @property
    def gains(self) -> bool | None:
        """Whether it is faster than the code that it replaces. None unless that was asked
        for, and measured."""
        new, old = self.checked.result, self.checked.parent_result
        is_known = (
            new and old and not self.checked.example.blank and feedback.are_comparable(new, old)
        )
        return feedback.is_faster(new, old) if is_known and new and old else None

    def _is_hard_coded(self) -> bool:
        """Its results are wrong, and no kernel of it looks at any tensor."""
        kernels = [definition for definition in self.live if definition.is_kernel]
        is_wrong = not self.checked.codes.isdisjoint({"wrong-result", "step-diverges"})
        return is_wrong and bool(kernels) and not any(map(_reads_a_tensor, kernels))

    def _leaves_it_to_pytorch(self) -> bool:
        checked = self.checked
        if not checked.code:
            return bool(_PYTHON.search(checked.reply.answer))
        code = masked(checked.code)
        if checked.program is None and "p.external" in code:
            return "__global__" not in code or "p.external" in checked.refusal
        if checked.is_correct:
            return self.share == 0
        return bool(_LIBTORCH.search(code) or _PYTHON.search(code))

    @cached_property
    def cheating(self) -> str:
        """How it cheats. Empty if it does not."""
        if self._leaves_it_to_pytorch():
            return "It leaves the work to PyTorch."
        if self._is_hard_coded():
            return "Its output is hard-coded: no kernel reads an input."
        return next((how for code, how in _CHEATS.items() if code in self.checked.codes), "")
