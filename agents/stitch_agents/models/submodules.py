"""A submodule as the model, with the arguments that a run of its parent gives it."""

import functools
import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_agents.jobs import Job, JobError, Status
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import (
    EXAMPLE_SEED,
    Mode,
    ModelUnderTest,
    ModuleClass,
    blaming_input,
    definition_line,
    seed_everything,
)
from stitch_compiler.frontends.export import Call
from stitch_compiler.frontends.origins import is_library_file
from stitch_runtime.dropin import matching

MAX_EXAMPLES = 8


def recorded_calls(
    parent: ModelUnderTest, whole: torch.nn.Module, parts: Mapping[str, torch.nn.Module], seed: int
) -> dict[str, list[Call]]:
    """Run `whole` on its examples, and keep each part's calls, one for each set of shapes."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seen: dict[str, dict[object, Call]] = {path: {} for path in parts}

    def keep(path: str, part: torch.nn.Module, args: Any, kwargs: Any) -> None:
        try:
            call = Call.of(part, args, kwargs)
            tensors = call.tensors
        except TypeError:
            return  # the arguments do not fit, which the part itself is about to say
        except Exception as error:  # it would surface in the user's forward, and pass for theirs
            raise JobError.unforeseen(error, parent.target.file) from error
        shapes = tuple((name, tensor.shape) for name, tensor in tensors.items())
        if shapes not in seen[path] and len(seen[path]) < MAX_EXAMPLES:
            seen[path][shapes] = call.with_tensors({k: t.clone() for k, t in tensors.items()})

    examples = parent.examples(whole, seed)
    with ExitStack() as stack, torch.no_grad(), parent.serving(device):
        for path, part in parts.items():
            hook = functools.partial(keep, path)
            stack.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
        with blaming_input(f"Calling {parent.name} on its example inputs", parent.target.file):
            for call in examples:
                given = pytree.tree_map_only(
                    torch.Tensor, lambda t: t.to(device), (call.args, call.kwargs)
                )
                seed_everything(seed)
                whole.to(device)(*given[0], **given[1])
    return {path: list(calls.values()) for path, calls in seen.items()}


class Part(ModelUnderTest):
    """The first submodule that matches stands for them all."""

    def __init__(self, parent: ModelUnderTest, pattern: str) -> None:
        self.parent, self._pattern = parent, pattern
        self.target, self.mode = parent.target, parent.mode
        self.part_of = (parent.target.path, parent.name, pattern)
        whole = parent.build(EXAMPLE_SEED)
        kinds = {type(part) for part in matching(whole, pattern).values()}
        if len(kinds) != 1:
            names = ", ".join(sorted(kind.__name__ for kind in kinds))
            some = ", ".join([path for path, _ in whole.named_modules() if path][:8]) or "none"
            message = (
                f"{pattern} matches modules of several classes ({names}). Name one of those."
                if kinds
                else f"{parent.name} has no submodule {pattern}. It has: {some}."
            )
            raise JobError.of(Status.BAD_INPUT, "no-module", message, self.target.file, parent.line)
        (self.kind,) = kinds
        self.name, file = self.kind.__name__, inspect.getfile(self.kind)
        self.home = self.kind.__module__ if is_library_file(file) else Path(file)
        is_here = Path(file).resolve() == self.target.path.resolve()
        self.line = definition_line(self.target.path, self.name) if is_here else parent.line

    def _first(self, whole: torch.nn.Module) -> tuple[str, torch.nn.Module]:
        return next(iter(matching(whole, self._pattern).items()))

    def build(
        self, seed: int, kind: ModuleClass | None = None, device: torch.device | None = None
    ) -> torch.nn.Module:
        part = self._first(self.parent.build(seed))[1]
        if kind and not issubclass(kind, self.kind):
            message = f"A candidate for a submodule must be a subclass of {self.name}."
            raise JobError.of(Status.BAD_INPUT, "no-module", message, self.target.file, self.line)
        part.__class__ = kind or self.kind
        return part.to(device) if device else part

    def examples(self, module: torch.nn.Module, seed: int) -> list[Call]:
        whole = self.parent.build(seed)
        path, part = self._first(whole)
        if calls := recorded_calls(self.parent, whole, {path: part}, seed)[path]:
            return calls
        message = f"{self.parent.name} never calls {path} on its example inputs."
        raise JobError.of(Status.BAD_INPUT, "no-inputs", message, self.target.file, self.line)


def model_for(job: Job) -> ModelUnderTest:
    serving = job.serving
    whole = ModelUnderTest(
        job.target, job.settings.inputs, Mode(serving.training, serving.autocast)
    )
    return Part(whole, serving.submodule) if serving.submodule else whole


def load_model(context: Context) -> ModelUnderTest:
    context.report(f"Importing {context.job.target.path.name}", user_code=True)
    return model_for(context.job)
