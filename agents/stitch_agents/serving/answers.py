"""Has Dynamo answer `torch.compiler.is_compiling()` as eager PyTorch does, wherever it can.

A library that asks mostly does so to avoid a branch on a tensor's value, and could not be traced
as one graph otherwise. Its graphs are compared with eager in `rehearsal.py`. No such comparison is
possible between graph breaks, so there libraries get eager's answer too.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import torch as variables

from stitch_compiler.frontends.origins import is_model_file, is_users_file

_QUESTIONS = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting,
    torch._utils.is_compiling,
    torch._dynamo.external_utils.is_compiling,
)


class _Thread(threading.local):
    gets_eagers: Callable[[str], bool] | None = None


_thread = _Thread()


@cache
def _install() -> None:
    usual = variables.tracing_state_functions

    def answers() -> dict[Any, Any]:
        with suppress(AttributeError):  # outside a trace
            file = InstructionTranslator.current_tx().output.current_tx.f_code.co_filename
            if _thread.gets_eagers and (file.startswith("<") or _thread.gets_eagers(file)):
                return usual() | dict.fromkeys(_QUESTIONS, False)
        return usual()

    variables.tracing_state_functions = answers  # type: ignore[assignment]


@contextmanager
def answering_as_eager(*, is_whole: bool) -> Iterator[None]:
    _install()
    before, _thread.gets_eagers = _thread.gets_eagers, is_users_file if is_whole else is_model_file
    try:
        yield
    finally:
        _thread.gets_eagers = before


def has_asked() -> bool:
    """Whether any code of the frame that Dynamo has just traced did."""
    return bool(InstructionTranslator.current_tx().inconsistent_side_effects)
