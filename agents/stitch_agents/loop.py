"""The one loop: the Planner sets a task, the Coder writes it, and the Verifier reviews the code.

`stitch run` fills the three roles with rules and the compiler, and `stitch optimize` with language
models. In both, the Verifier's measurements alone decide what is kept.
"""

from typing import Protocol, TypeVar

Task = TypeVar("Task")
Code = TypeVar("Code")
Review = TypeVar("Review")
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)


class Planner(Protocol[_In, _Out]):
    def plan(self, review: _In | None, /) -> _Out | None:
        """The next task, given the review of the last. None ends the loop."""


class Coder(Protocol[_In, _Out]):
    def write(self, task: _In, /) -> _Out: ...


class Verifier(Protocol[_In, _Out]):
    def review(self, code: _In, /) -> _Out: ...


def iterate(
    planner: Planner[Review, Task], coder: Coder[Task, Code], verifier: Verifier[Code, Review]
) -> Review | None:
    """The last review, if the Planner set any task."""
    review = None
    while (task := planner.plan(review)) is not None:
        review = verifier.review(coder.write(task))
    return review
