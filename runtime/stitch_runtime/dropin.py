"""The loader that a generated wrapper calls, and the functions that users call on its instances."""

import functools
import importlib.util
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch._compile import _disable_dynamo

from stitch_runtime.binding import Binding, strict
from stitch_runtime.errors import FallbackWarning, NotCompiledError, StitchError
from stitch_runtime.generated import GeneratedClass
from stitch_runtime.importing import import_file
from stitch_runtime.record import Record
from stitch_runtime.support import finish_writes
from stitch_runtime.tracing import is_tracing
from stitch_runtime.weights.flags import follow_exports

MAX_CAUSES = 64


def load(wrapper: str | os.PathLike[str], record: dict[str, Any]) -> Any:
    """A subclass of the original module, whose `forward` runs the CUDA program beside `wrapper`."""
    path, parsed = Path(wrapper).resolve(), Record.parse(record)
    finish_writes(path.parent)
    follow_exports()
    file, name = parsed.original
    if (path.parent / file).is_file():
        source = import_file(path.parent / file)
    elif file.endswith(".py") or not importlib.util.find_spec(file.partition(".")[0]):
        raise StitchError(f"{path.name} needs the original module, and {file} is not beside it.")
    else:
        source = importlib.import_module(file)
    original = getattr(source, name, None)
    if not (isinstance(original, type) and issubclass(original, torch.nn.Module)):
        raise StitchError(f"{file} no longer defines the module class {name}.")
    return _subclass(original, GeneratedClass(path, parsed, original))


def _allows_graph_breaks() -> bool:
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export or tracer.error_on_graph_break)


# As `torch.compiler.assume_constant_result`, which would take a second to import Dynamo.
vars(_allows_graph_breaks)["_dynamo_marked_constant"] = True


def may_leave_graph() -> bool:
    """False under export and `fullgraph=True`, whose graph must hold the whole call."""
    if not torch.compiler.is_compiling():
        return True
    return torch.compiler.is_dynamo_compiling() and _allows_graph_breaks()


def _subclass(original: Any, generated: GeneratedClass) -> type:
    def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        binding = binding_of(module)
        try:
            return binding.call(module, args, kwargs)
        except NotCompiledError as miss:
            fall_back(generated.record.original[1], binding.fallbacks, str(miss))
            generated.last_run.note(str(miss))
        return original.forward(module, *args, **kwargs)

    between_graphs = _disable_dynamo(run)

    class Stitched(original):  # type: ignore[misc]
        _stitch_class = generated

        @functools.wraps(original.forward)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing():
                return original.forward(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                return run(self, args, kwargs)
            if may_leave_graph() or strict():
                return between_graphs(self, args, kwargs)
            return original.forward(self, *args, **kwargs)

        def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = super()._apply(*args, **kwargs)
            binding_of(self).release_if_moved(self)
            return result

        def _load_from_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
            binding_of(self).invalidate()
            return super()._load_from_state_dict(*args, **kwargs)

    return Stitched


def fall_back(name: str, counts: Counter[str], cause: str) -> None:
    """Count a call that is about to run in PyTorch, and warn of a new cause."""
    if strict():
        message = f"{name} cannot run its CUDA program, because {cause}. STITCH_STRICT is set."
        raise NotCompiledError(message) from None
    if cause not in counts and len(counts) >= MAX_CAUSES:
        cause = "of other causes"
    if cause not in counts:
        message = f"{name} is running in PyTorch, not as its CUDA program, because {cause}."
        warnings.warn(message, FallbackWarning, stacklevel=6)
    counts[cause] += 1


def binding_of(module: Any) -> Binding:
    binding = vars(module).get("_stitch")
    if not isinstance(binding, Binding) or binding.owner != id(module):
        binding = vars(module)["_stitch"] = Binding(module._stitch_class, module)
        if not strict():  # as the Verifier's runs are
            binding.generated.last_run.begin()
    return binding


def is_stitched(module: object) -> bool:
    return isinstance(getattr(type(module), "_stitch_class", None), GeneratedClass)


def _stitched_parts(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return filter(is_stitched, module.modules())


def matching(model: torch.nn.Module, pattern: str) -> dict[str, torch.nn.Module]:
    """The submodules of that class name, or whose path fits it with `*` for one name."""
    wanted = pattern.split(".")
    return {
        path: part
        for path, part in model.named_modules()
        if path
        and (
            type(part).__name__ == pattern
            or (
                len(names := path.split(".")) == len(wanted)
                and all(map(fnmatchcase, names, wanted))
            )
        )
    }


def swap(model: torch.nn.Module, generated: Any) -> list[str]:
    """Make the submodules that a generated class was compiled for instances of it, in place.

    The model itself is one, with the path "", if it is of that class.
    They keep their parameters, and share one workspace. Returns their paths. One that was built
    with other settings stays as it is, with a warning.
    """
    if not isinstance(getattr(generated, "_stitch_class", None), GeneratedClass):
        raise StitchError(f"{generated!r} is not a generated class.")
    shared: GeneratedClass = generated._stitch_class
    original, part_of = shared.original, shared.record.part_of
    pattern = part_of[-1] if part_of else original.__name__
    found = {"": model} | matching(model, pattern)
    parts = {path: part for path, part in found.items() if type(part) in (original, generated)}
    if not parts:
        raise StitchError(f"{type(model).__name__} has no {original.__name__} at {pattern}.")
    refusals = {path: shared.misfit(part) for path, part in parts.items()}
    if all(refusals.values()):  # the model may yet be moved or cast, so its calls must decide
        refusals = dict.fromkeys(parts)
    for path, refusal in refusals.items():
        if refusal:
            message = f"{path} stays in PyTorch, because {refusal}."
            warnings.warn(message, FallbackWarning, stacklevel=3)
        else:
            parts[path].__class__ = generated
    return [path for path, refusal in refusals.items() if not refusal]


def refresh(module: torch.nn.Module) -> None:
    """Read the weights of every generated module in `module` again."""
    for part in _stitched_parts(module):
        binding_of(part).refresh(part)


def freeze(module: torch.nn.Module) -> None:
    """Stop watching for writes to the weights of every generated module in `module`."""
    for part in _stitched_parts(module):
        binding = binding_of(part)
        binding.is_frozen = True
        binding.invalidate()


def fallbacks(module: torch.nn.Module) -> dict[str, int]:
    """How many calls the generated modules in `module` handed to their originals, by cause."""
    return dict(sum((binding_of(part).fallbacks for part in _stitched_parts(module)), Counter()))


def tune(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Time the library algorithms for calls shaped like this one, and remember the fastest."""
    if not is_stitched(module):
        raise StitchError(f"{type(module).__name__} is not a generated module.")
    binding_of(module).tune(module, args, kwargs)
