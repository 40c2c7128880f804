"""transformers' processors and stopping criteria, with fewer launches for the same results."""

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any

import torch

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_BANS_UNTIL: dict[str, Callable[[Any], int]] = {
    "MinLengthLogitsProcessor": lambda p: p.min_length,
    "MinNewTokensLengthLogitsProcessor": lambda p: p.prompt_length_to_skip + p.min_new_tokens,
}
"""These search the vocabulary for the same few tokens in each step."""


def is_inert(part: object) -> bool:
    """Whether a processor, a criterion or a streamer is the library's own, with no callback."""
    if part is None:
        return True
    callbacks = (FunctionType, MethodType, partial, torch.nn.Module)
    is_own = type(part).__module__.startswith("transformers.generation.")
    return is_own and not any(isinstance(each, callbacks) for each in vars(part).values())


class _Ban:
    def __init__(self, processor: Processor, until: int) -> None:
        self._processor, self._until = processor, until
        self._banned: torch.Tensor | None = None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[-1] >= self._until:
            return scores.clone()
        if self._banned is None:
            self._banned = self._processor(ids, torch.zeros_like(scores)).isinf()
        return scores.masked_fill(self._banned, -math.inf)


def chained(processors: Any) -> Processor:
    """Of inert ones. The library's list inspects each one's signature again for each token."""
    if any(len(inspect.signature(each.__call__).parameters) != 2 for each in processors):
        return processors  # type: ignore[no-any-return]
    steps = [
        _Ban(each, until(each)) if (until := _BANS_UNTIL.get(type(each).__name__)) else each
        for each in processors
    ]
    return lambda ids, scores: reduce(lambda x, step: step(ids, x), steps, scores)


def last_length(criteria: Any) -> float:
    names = ("max_length", "max_position_embeddings")
    limits = (getattr(each, name, None) for each in criteria for name in names)
    return min((limit for limit in limits if isinstance(limit, int)), default=math.inf)


class Criteria(list[Any]):
    """Of inert ones. That of the length is left out for as long as it can only say no."""

    def __init__(self, criteria: Any) -> None:
        super().__init__(criteria)
        self._all, self._end = criteria, last_length(criteria)
        self._others = [each for each in criteria if type(each).__name__ != "MaxLengthCriteria"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._all, name)

    def __call__(self, ids: torch.Tensor, scores: Any) -> Any:
        if ids.shape[-1] >= self._end or not self._others:
            return self._all(ids, scores)
        return reduce(operator.or_, (each(ids, scores) for each in self._others))
