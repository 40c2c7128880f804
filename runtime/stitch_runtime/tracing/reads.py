"""Finds every Python value that `forward` can have read, as it runs.

Code reaches a value only by the names that it holds, or hands to `getattr`. So, as each function is
entered, its names are followed from the module and from its globals, and whatever they lead to is
saved. That happens before the function runs, so the same copies show what `forward` changed, undo
it, and become the guards.
"""

import dis
import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from types import (
    CodeType,
    FrameType,
)
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from stitch_runtime.errors import AssignmentError, NotCompiledError
from stitch_runtime.hooks import has_other_hooks
from stitch_runtime.tracing.guards import Attribute, Computed, Place
from stitch_runtime.tracing.reach import LOOKUPS, TORCH, Reach, is_torch_code
from stitch_runtime.tracing.switches import is_getter

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELLING = tuple(
    TORCH + part for part in ("nn", "ao", "backends", "distributed", "distributions")
)
"""The parts of PyTorch that models are built of. The rest is machinery."""
_SETTINGS = (TORCH + "backends", TORCH + "__init__.py")
"""Their functions read settings from `torch._C`."""
_SETTING = torch.backends.ContextProp.__get__.__code__
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MUTED = ("<frozen importlib", *(_STANDARD + name for name in ("logging", "warnings", "inspect")))
_CALL, _ASSIGN = torch.nn.Module._call_impl.__code__, torch.nn.Module.__setattr__.__code__
_MODULE_TABLES = [k for k, v in vars(torch.nn.Module()).items() if isinstance(v, dict | set)]
_LOG_LEVELS: dict[CodeType, Callable[..., object]] = {
    method.__code__: method for method in (Logger.isEnabledFor, Logger.getEffectiveLevel)
}
_PRINTERS = {"print", "write", "debug", "info", "warn", "warning", "warning_once", "_assert"}


class _Thread(threading.local):
    reads: "Reads | None" = None


_thread = _Thread()


def is_tracing() -> bool:
    return _thread.reads is not None


def users_place() -> tuple[str, int]:
    """The innermost file and line of `forward` that are outside PyTorch."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Reads.run.__code__:
        if not frame.f_code.co_filename.startswith((TORCH, _OURS, _STANDARD + "contextlib")):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "", 0


def is_shown(frame: FrameType) -> bool:
    """Whether text that this frame is making can only end in a message."""
    code = frame.f_code
    if is_machinery(code.co_filename):
        return True
    spans = {each: _span(each) for each in dis.get_instructions(code)}
    own = next(span for each, span in reversed(spans.items()) if each.offset <= frame.f_lasti)
    printers = [
        s for each, s in spans.items() if each.opcode in dis.hasname and each.argval in _PRINTERS
    ]
    calls = (s for each, s in spans.items() if each.opname.startswith("CALL"))
    return any(
        start <= printer[0] <= printer[1] <= own[1] <= end
        for start, end in calls
        for printer in printers
    )


def is_machinery(file: str) -> bool:
    """Whether it is Python's, PyTorch's or Stitch's."""
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return is_standard or file.startswith((TORCH, _OURS))


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column where its source begins, and where it ends."""
    line, last_line, column, last_column = (n or 0 for n in instruction.positions or [0] * 4)
    return (line, column), (last_line, last_column)


def users_line() -> str:
    file, line = users_place()
    return file and f"{os.path.basename(file)}:{line}"


@dataclass
class _Names:
    attributes: set[str]
    """A string may name one too."""
    variables: set[str]
    imports: set[str]
    subscripted: set[str]
    """Those of all three that are used as in `name["key"]`."""
    wholes: set[str]
    """Those that are used in any other way."""


@functools.lru_cache(4096)
def _names(code: CodeType) -> _Names:
    texts = (text for text in pytree.tree_leaves(code.co_consts) if isinstance(text, str))
    words = {word for text in texts for word in (text, *text.split("."))}
    found, instructions = (
        _Names(words, set(), set(), set(), {*words, *code.co_freevars}),
        [*dis.get_instructions(code)],
    )
    for index, instruction in enumerate(instructions):
        if instruction.opcode in dis.hasname:
            name, after = instruction.argval, instructions[index + 1 : index + 3]
            is_item = [each.opname for each in after] == ["LOAD_CONST", "BINARY_SUBSCR"]
            (found.subscripted if is_item and type(after[0].argval) is str else found.wholes).add(
                name
            )
            if instruction.opname.endswith("GLOBAL"):
                found.variables.add(name)
            else:
                found.attributes.update(name.split("."))
                found.imports.update([name] * (instruction.opname == "IMPORT_NAME"))
    return found


def _noting(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(owner: object, name: str, /, *rest: object) -> Any:
        if reads := _thread.reads:
            reads.learn({name})
            if issubclass(type(owner), torch.Tensor) and not hasattr(type(owner), name):
                reads.note_attribute(owner, name)
        return builtin(owner, name, *rest)

    return look_up


def _length(value: Any, /) -> Any:
    """Python's `len` would make a plain int of a run-time size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _next(iterator: Any, /, *default: object) -> Any:
    """No guard sees into one that is written in C, as `itertools.count` is."""
    if (reads := _thread.reads) and reads.has_reached(iterator):
        reads.refusal = AssignmentError("forward advances an iterator that it keeps", users_place())
        raise reads.refusal
    return next(iterator, *default)


_BUILTINS = {
    "getattr": _noting(getattr),
    "hasattr": _noting(hasattr),
    "len": _length,
    "next": _next,
}


class Reads(Reach):
    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__(root)
        self.refusal: NotCompiledError | None = None
        self.assignments: dict[tuple[int, str], tuple[str, int]] = {}
        """Where each attribute was first assigned, by its module's id and its name."""
        self._used: dict[int, torch.nn.Module] = {}
        """The modules that have had a method called, if only to get a child."""
        self._at_last_index = (0, 0, 0)
        """How many places, objects and used modules there were by then."""
        self._entered: set[tuple[CodeType, int]] = set()
        self._imports: set[str] = set()
        self._replaceable: set[str] = set()
        """The imports in the user's own code, which a notebook may load anew."""
        self._tensor_attributes: set[tuple[int, str]] = set()
        self._asked: dict[int, tuple[object, set[str]]] = {}
        """The same of fake tensors, each of which is kept so that its id stays its own."""
        self._log_questions: set[tuple[CodeType, tuple[object, ...]]] = set()
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._muted: FrameType | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._visit("forward", function)
        watcher = sys.gettrace()
        _thread.reads, self._entered = self, set()
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(watcher)
            _thread.reads = self._muted = None
            while self._shadowed:
                variables, name = self._shadowed.pop()
                del variables[name]
            for name in self._imports:  # some were not loaded yet
                self._visit(name, sys.modules.get(name))
            while self._replaceable:
                name = self._replaceable.pop()
                self.places.append(Computed(name, functools.partial(sys.modules.get, name)))

    def note_attribute(self, tensor: object, name: str) -> None:
        """Tensors are too many for all their attributes to be guarded."""
        if isinstance(tensor, FakeTensor):
            self._asked.setdefault(id(tensor), (tensor, set()))[1].add(name)
        elif (id(tensor), name) not in self._tensor_attributes:
            self._tensor_attributes.add((id(tensor), name))
            self.places.append(Attribute(f"a tensor's {name}", tensor, name))

    def asked_of(self, fake: torch.Tensor) -> set[str]:
        return self._asked.get(id(fake), (None, set[str]()))[1]

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if self._muted:
            return None
        if code in _LOG_LEVELS:
            given = tuple(frame.f_locals.values())
            if (code, given) not in self._log_questions:
                self._log_questions.add((code, given))
                question = functools.partial(_LOG_LEVELS[code], *given)
                self.places.append(Computed("a logger's level", question))
        if code.co_filename.startswith(_MUTED):
            self._muted, frame.f_trace_lines = frame, False
            return self._on_muted
        if (code, id(frame.f_globals)) not in self._entered:
            self._entered.add((code, id(frame.f_globals)))
            self._enter(frame)
        if code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self._paths:
            self._used[id(frame.f_locals["self"])] = frame.f_locals["self"]
        if code is _CALL and has_other_hooks(module := frame.f_locals["self"]):
            path = self._paths.get(id(module)) or type(module).__name__
            self.refusal = NotCompiledError(f"{path} has forward hooks")
            raise self.refusal  # before a hook can keep a fake tensor
        if code is _SETTING:
            self._visit("", frame.f_locals["self"].getter)
        if code is _ASSIGN:
            attribute = id(frame.f_locals["self"]), frame.f_locals["name"]
            self.assignments.setdefault(attribute, users_place())
            self.learn({attribute[1]})
        is_lookup = code.co_name in LOOKUPS and code.co_argcount == 2
        if is_lookup and isinstance(name := frame.f_locals.get(code.co_varnames[1]), str):
            self.learn({name})
        return None

    def _on_muted(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._muted = None
        return self._on_muted

    def _enter(self, frame: FrameType) -> None:
        code, variables, file = frame.f_code, frame.f_globals, frame.f_code.co_filename
        if file.startswith(_OURS):
            return
        self.codes.add(code)
        self._release(code)
        if file.startswith(_SETTINGS):
            for getter in filter(is_getter, map(vars(torch._C).get, _names(code).attributes)):
                self._visit("", getter)
        if is_torch_code(code) and not file.startswith(_MODELLING):
            return
        names = _names(code)
        attributes, named = names.attributes, names.variables
        place = self._place("the global ", variables)
        self._globals[id(variables)] |= named | (set(variables) if "globals" in named else set())
        self._subscripted |= names.subscripted
        self.learn(attributes | {code.co_name}, names.wholes)
        for name in named & place.saved.keys():
            self._visit(name, place.saved[name])
        imports = names.imports
        if "import_module" in attributes | named or ("sys" in named and "modules" in attributes):
            imports = imports | (attributes & sys.modules.keys())
        for name in imports:
            modules = {name, name.partition(".")[0], variables.get("__package__") or name}
            self._imports |= modules
            for module in modules:
                self._visit(module, sys.modules.get(module))
        if not is_torch_code(code):
            if not (file.startswith(_STANDARD) or "site-packages" in file):
                self._replaceable |= imports
            self._enter_builtins(frame.f_builtins, named - variables.keys())
            if "__dict__" in attributes or "vars" in named:
                self._takers.add(type(frame.f_locals.get(next(iter(code.co_varnames), ""))))
            for name in named & _BUILTINS.keys() - variables.keys():
                variables[name] = _BUILTINS[name]
                self._shadowed.append((variables, name))

    def _enter_builtins(self, builtins: dict[str, Any], named: set[str]) -> None:
        """Those that a program has added, as a global for all its files."""
        for name in named & builtins.keys():
            if getattr(builtins[name], "__module__", None) != "builtins":
                self._place("the built-in ", builtins)
                self._globals[id(builtins)].add(name)
                self._visit(name, builtins[name])

    def note_indexing(self) -> None:
        self._at_last_index = len(self.places), len(self.objects), len(self._used)

    def before_indexing(self, more: list[Place]) -> tuple[list[Place], list[tuple[str, object]]]:
        """The places and objects that can have been read by the last indexing operator."""
        places, objects, used = self._at_last_index
        parents = [self._root, *list(self._used.values())[:used]]
        near = {id(part) for parent in parents for part in (parent, *parent.children())}
        far = [part for part in self._root.modules() if id(part) not in near]
        tables = (vars(part).get(name) for part in far for name in _MODULE_TABLES)
        unread = {*map(id, far), *map(id, map(vars, far)), *map(id, tables)}
        return (
            [p for p in (*self.places[:places], *more) if id(p.owner) not in unread],
            [entry for entry in self.objects[:objects] if id(entry[1]) not in unread],
        )
