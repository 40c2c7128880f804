"""The user's module class, how to construct it, and its example inputs. Runs the user's code."""

import ast
import inspect
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from stitch_agents.jobs import JobError, Status, Target
from stitch_agents.models.examples import Made, as_arguments, as_made, place_of, why_unusable
from stitch_agents.models.gpu_init import drawing_on_gpu
from stitch_compiler.frontends.export import Call
from stitch_compiler.frontends.origins import user_frame
from stitch_runtime.importing import import_file

ModuleClass = type[torch.nn.Module]

EXAMPLE_SEED = 0
"""For the module's own weights and its example, and for all else that decides which program is
written. A job's seed gives only further trials."""


@dataclass(frozen=True)
class Mode:
    """How the module is served."""

    training: bool = False
    autocast: str | None = None
    """The name of the type."""


def seed_everything(seed: int) -> None:
    # torch.manual_seed also keeps a stack trace for each kind of device that is absent.
    torch.default_generator.manual_seed(seed)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def is_out_of_memory(error: BaseException | str) -> bool:
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    is_told = any(phrase in str(error) for phrase in phrases)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or is_told


def locate(error: BaseException) -> tuple[str, int] | None:
    """The user's line that an exception came from."""
    if isinstance(error, SyntaxError) and error.filename:
        return error.filename, error.lineno or 1
    frames = traceback.extract_tb(error.__traceback__)
    return user_frame((frame.filename, frame.lineno or 1) for frame in frames)


def summarise(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error).strip()
    if "cannot contain null bytes" in text:
        text += ". If the file is UTF-16, save it as UTF-8"
    return f"{type(error).__name__}: {text}".rstrip(": ")


@contextmanager
def blaming_input(doing: str, file: str, line: int = 1) -> Iterator[None]:
    """Turn a failure of the user's code into one finding, on their line or else on this one."""
    try:
        yield
    except JobError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise
        message = f"{doing} failed: {summarise(error)[:1000]}"
        where = locate(error) or (file, line)
        raise JobError.of(Status.BAD_INPUT, "bad-module", message, *where) from error


def load_file(path: Path) -> ModuleType:
    """Import it as a script run from here would be: its folder and ours are on the path."""
    for folder in (path.resolve().parent, Path.cwd()):
        if str(folder) not in sys.path and not (folder / "__init__.py").exists():
            sys.path.append(str(folder))
    sys.argv = [str(path)]
    return import_file(path)


def _is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def find_class(source: ModuleType, target: Target, usual: tuple[str, ...]) -> ModuleClass:
    """The named class, or else one with a usual name, or else the one that no other uses."""
    own = {
        name: value
        for name, value in vars(source).items()
        if _is_module_class(value) and value.__module__ == source.__name__
    }
    for name in [target.name] if target.name else usual:
        if _is_module_class(found := getattr(source, name, None)):
            assert isinstance(found, type)
            return found
    definitions = [
        n for n in ast.parse(target.path.read_bytes()).body if isinstance(n, ast.ClassDef)
    ]
    used = {
        node.id
        for definition in definitions
        for node in ast.walk(definition)
        if isinstance(node, ast.Name) and node.id != definition.name
    }
    top: list[ModuleClass] = [value for name, value in own.items() if name not in used]
    if len(top) == 1 and not target.name:
        return top[0]
    file = target.path.name
    if target.name:
        message = f"{file} has no module class {target.name}. It has: {', '.join(own) or 'none'}."
    elif own:
        message = f"{file} has several module classes ({', '.join(own)}). Name one as {file}:CLASS."
    else:
        message = f"{file} defines no subclass of torch.nn.Module."
    raise JobError.of(Status.BAD_INPUT, "no-module", message, target.file)


def definition_line(path: Path, class_name: str, method: str | None = None) -> int:
    """Where a class, or one of its methods, is defined in this file."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            methods = (n for n in node.body if isinstance(n, ast.FunctionDef) and n.name == method)
            return next(methods, node).lineno
    return 1


class ModelUnderTest:
    def __init__(self, target: Target, inputs: Target | None, mode: Mode = Mode()) -> None:
        self.target, self.mode = target, mode
        self.part_of: tuple[Path, str, str] | None = None
        """For a submodule: its parent's file and class, and the pattern that chose it."""
        with blaming_input(f"Importing {target.path.name}", target.file):
            self._source = load_file(target.path)
        self._make: Callable[[], Any] | None = None
        if inputs:
            with blaming_input(f"Importing {inputs.path.name}", inputs.file):
                self._make = getattr(load_file(inputs.path), inputs.name or "", None)
            if not callable(self._make):
                message = f"{inputs.path.name} has no function {inputs.name}."
                raise JobError.of(Status.BAD_INPUT, "no-inputs", message, inputs.file)
        if inputs and not target.name:
            returned = type(self._call_maker(EXAMPLE_SEED)[0])
            if returned in vars(self._source).values():
                target = Target(target.file, returned.__name__)
        self.kind = find_class(self._source, target, ("Model",))
        self.name = next(name for name, value in vars(self._source).items() if value is self.kind)
        if target.name or getattr(self._source, "Model", None) is self.kind:
            self.name = target.name or "Model"
        self.line = definition_line(target.path, self.kind.__name__)
        self.home: Path | str = target.path
        """The file or installed module that the class is imported from."""
        if not (inputs or hasattr(self._source, "get_inputs")):
            message = (
                f"{self.name} has no example inputs. Add get_inputs(), which returns a list of "
                "arguments, and get_init_inputs() for the constructor's. Or pass --inputs "
                "FILE:FUNCTION, a function that returns (module, args), or end the command with "
                "`-- python SCRIPT` to record a real run."
            )
            raise JobError.of(Status.BAD_INPUT, "no-inputs", message, target.file, self.line)

    def serving(self, device: torch.device) -> AbstractContextManager[Any]:
        """What the module is called under."""
        if self.mode.autocast is None:
            return nullcontext()
        return torch.autocast(device.type, getattr(torch, self.mode.autocast), cache_enabled=False)

    def _call_maker(self, seed: int) -> Made:
        return self._all_made(seed)[0]

    def _all_made(self, seed: int) -> list[Made]:
        assert self._make is not None
        seed_everything(seed)
        where = place_of(self._make) or (self.target.file, 1)
        with blaming_input("The inputs function", *where), drawing_on_gpu():
            made = self._make()
            items = [made] if as_made(made) or not isinstance(made, Iterable) else list(made)
        if items and all(map(as_made, items)):
            return [each for each in map(as_made, items) if each]
        message = (
            "The inputs function must return (module, args) or (module, args, kwargs), "
            "or a list of those."
        )
        raise JobError.of(Status.BAD_INPUT, "no-inputs", message, *where)

    def build(
        self, seed: int, kind: ModuleClass | None = None, device: torch.device | None = None
    ) -> torch.nn.Module:
        """A new module, in its mode. With `kind`, one of that class, constructed the same way."""
        if self._make:
            module = self._build_by_maker(seed, kind).train(self.mode.training)
        else:
            module = self._construct(seed, kind, on_gpu=bool(device and device.type == "cuda"))
        return module.to(device) if device else module

    def _construct(self, seed: int, kind: ModuleClass | None, on_gpu: bool) -> torch.nn.Module:
        seed_everything(seed)
        with self._calling("get_init_inputs"):
            args, kwargs = as_arguments(getattr(self._source, "get_init_inputs", list)())
        seed_everything(seed)
        if kind is None:
            self._check_constructor(args, kwargs)
        blame = blaming_input(f"Constructing {self.name}", self.target.file, self.line)
        with nullcontext() if kind else blame, drawing_on_gpu(stays=on_gpu):
            return (kind or self.kind)(*args, **kwargs).train(self.mode.training)

    def _check_constructor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            inspect.signature(self.kind.__init__, follow_wrapped=False).bind(None, *args, **kwargs)
        except TypeError as error:
            message = f"get_init_inputs() must return the arguments of {self.name}(): {error}."
            raise self._misfit("__init__", message) from None

    def _misfit(self, method: str, message: str) -> JobError:
        line = definition_line(self.target.path, self.kind.__name__, method)
        return JobError.of(Status.BAD_INPUT, "no-inputs", message, self.target.file, line)

    def _calling(self, function: str) -> AbstractContextManager[None]:
        file, line = place_of(getattr(self._source, function, None)) or (self.target.file, 1)
        return blaming_input(f"{function}()", file, line)

    def candidate_class(self, candidate: Target) -> ModuleClass:
        """Imports its file."""
        return find_class(load_file(candidate.path), candidate, ("ModelNew", self.name, "Model"))

    def is_drop_in(self, kind: ModuleClass) -> bool:
        """Whether an instance of the original can be made one of this class."""
        return issubclass(kind, self.kind) and kind.__init__ is self.kind.__init__

    def _build_by_maker(self, seed: int, kind: ModuleClass | None) -> torch.nn.Module:
        constructor = self.kind.__init__
        calls: dict[int, tuple[Any, ...]] = {}

        def noting(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
            calls[id(module)] = (args, kwargs, torch.get_rng_state())
            constructor(module, *args, **kwargs)

        is_drop_in = kind is None or self.is_drop_in(kind)
        if not is_drop_in:
            self.kind.__init__ = noting  # type: ignore[method-assign, assignment]
        try:
            module = self._call_maker(seed)[0]
        finally:
            if not is_drop_in:
                self.kind.__init__ = constructor  # type: ignore[method-assign]
        if type(module) is not self.kind:
            message = f"The inputs function returns a {type(module).__name__}, not a {self.name}."
            raise JobError.of(Status.BAD_INPUT, "no-inputs", message, self.target.file, self.line)
        if kind is None or is_drop_in:
            module.__class__ = kind or self.kind  # keeps whatever the function did to it
            return module
        args, kwargs, random_state = calls[id(module)]
        torch.set_rng_state(random_state)
        types = {p.dtype for p in module.parameters() if p.is_floating_point()}
        with drawing_on_gpu():
            other = kind(*args, **kwargs)
        return other.to(types.pop()) if len(types) == 1 else other

    def draw(self, module: torch.nn.Module, seed: int) -> Call:
        """Example arguments for `module`."""
        return self.examples(module, seed)[0]

    def _drawn(self, seed: int) -> Any:
        """Straight on the GPU where that works, since inputs can be many gigabytes."""
        drawn = None
        if torch.cuda.is_available():
            seed_everything(seed)
            with suppress(Exception), torch.device("cuda"):
                drawn = self._source.get_inputs()
        if drawn is None:
            seed_everything(seed)
            drawn = self._source.get_inputs()
        return drawn

    def examples(self, module: torch.nn.Module, seed: int) -> list[Call]:
        """All the example calls. Most modules have one."""
        if self._make:
            calls = [made[1:] for made in self._all_made(seed)]
        else:
            with self._calling("get_inputs"):
                calls = [as_arguments(self._drawn(seed))]
        try:
            examples = [Call.of(module, args, kwargs) for args, kwargs in calls]
        except TypeError as error:
            message = f"The example inputs do not fit {self.name}.forward: {error}."
            raise self._misfit("forward", message) from None
        if why := why_unusable(examples[0]):
            where = place_of(self._make or self._source.get_inputs) or (self.target.file, 1)
            message = f"The example inputs cannot be used: {why}."
            raise JobError.of(Status.BAD_INPUT, "no-inputs", message, *where)
        return examples
