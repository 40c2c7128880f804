"""Builds Dynamo's guards for a trace anew, on the objects of a call, and digests what they require.

A guard takes its expected value from the object that it is built on. So if the digest is the one
that was taken when the trace was made, in whichever process, the trace holds for this call too.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import guards as dynamo
from torch._dynamo.mutation_guard import install_generation_tagging_init
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import get_global_source_name, get_local_source_name
from torch._guards import Guard, GuardBuilderBase, GuardsSet
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, _ShapeGuardsHelper
from torch.utils import _device
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from stitch_runtime.cache import digest

Scope = dict[str, Any]
_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}\b")
_IDENTITY = re.compile(r"\b\d{7,}\b")


def _code_digest(code: CodeType) -> str:
    constants = (_code_digest(c) if isinstance(c, CodeType) else _plain(c) for c in code.co_consts)
    return digest(code.co_qualname, code.co_code, *code.co_names, *constants)


def _plain(value: object) -> str:
    parts = sorted(map(repr, value)) if isinstance(value, frozenset) else value
    return _ADDRESS.sub("", repr(parts))


class _Portraits(dict[int, str]):
    """Says what objects are, in words that are the same in every process."""

    def of(self, value: object) -> str:
        if id(value) not in self:
            self[id(value)] = self._new(value)
        return self[id(value)]

    def _new(self, value: object) -> str:
        if isinstance(value, CodeType):
            return _code_digest(value)
        if isinstance(value, FunctionType):
            wrapped = vars(value).get("__wrapped__")
            return self.of(value.__code__) + (self.of(wrapped) if wrapped else "")
        if value is torch.Tensor:  # the runtime wraps some of its methods when a program is loaded
            return repr(value)
        if isinstance(value, type):  # Dynamo takes its methods for granted
            found = ((name, function_in(each)) for name, each in vars(value).items())
            methods = sorted(name + self.of(function) for name, function in found if function)
            return digest(repr(value), *methods, *map(self.of, value.__bases__))
        if isinstance(value, torch.Tensor):
            return str(id(value))
        if isinstance(value, ModuleType):
            return value.__name__
        return self.of(type(value)) + ("" if isinstance(value, torch.nn.Module) else _plain(value))


def portraits(functions: Iterable[tuple[str, FunctionType]]) -> list[str]:
    known = _Portraits()
    return sorted(name + known.of(each) + _plain(each.__defaults__) for name, each in functions)


def function_in(attribute: object) -> FunctionType | None:
    if isinstance(attribute, property | staticmethod | classmethod):
        attribute = attribute.fget if isinstance(attribute, property) else attribute.__func__
    return attribute if isinstance(attribute, FunctionType) else None


class Built(dynamo.CheckFunctionManager):
    """It keeps the objects that it knows by identity, so that no other can take their place."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._held: dict[str, object] = {}
        super().__init__(*args, **kwargs)
        self.check = self.guard_manager.root.check

    def id_ref(self, obj: object, obj_str: str) -> int:
        self._held[str(id(obj))] = obj
        return id(obj)

    def digest(self) -> str:
        install_generation_tagging_init()  # as Dynamo does to `nn.Module` when it first traces
        known, held = _Portraits(), self._held
        text = _IDENTITY.sub(
            lambda number: known.of(held[number[0]]) if number[0] in held else number[0],
            _ADDRESS.sub("", str(self.guard_manager)),
        )
        return digest(*sorted(text.splitlines()), str(GlobalStateGuard().__getstate__()))


class _Quiet(Guard):
    """A stored guard often names what a call lacks, for which Dynamo's own logs a traceback."""

    def create(self, builder: GuardBuilderBase) -> Any:
        return self.create_fn(builder, self)


def _unbound(guard: Guard) -> Guard:
    """Without the objects that it was built on, and the lines that it came from."""
    create: Any = guard.create_fn
    if isinstance(create, partial) and guard.create_fn_name() == "TENSOR_MATCH":
        create = create.func
    return _Quiet(guard.originating_source, create)


@dataclass(frozen=True)
class Guards:
    """Which things are guarded, and in which way. It has none of their values."""

    listed: list[Guard]
    key_orders: set[Any]
    layouts: dict[Any, Any]
    """The sizes and strides of each tensor, with None for those that are open."""
    size_tests: list[str]
    builtins: str | None

    @staticmethod
    def of(output: Any) -> "Guards":
        """From Dynamo's `OutputGraph`, once it has built its own."""
        every = sorted(output.guards, key=Guard.sort_key)
        sized = (guard for guard in every if guard.create_fn_name() == "SHAPE_ENV")
        layouts = output.input_source_to_sizes_strides
        return Guards(
            [*map(_unbound, every)],
            set(output.guard_on_key_order),
            pytree.tree_map(dynamo.convert_int_to_concrete_values, layouts),
            [test for guard in sized for test in guard.code_list or ()],
            output.name_of_builtins_dict_key_in_fglobals,
        )

    def global_names(self) -> set[str]:
        sources = [guard.originating_source for guard in self.listed]
        for guard in self.listed:  # as of two ways to one object
            sources += filter(_is_source, getattr(guard.create_fn, "keywords", {}).values())
        return {name for name in (*map(get_global_source_name, sources), self.builtins) if name}

    def of_arguments(self) -> "Guards":
        """Without those on the module and on globals, which take most of the time."""

        def is_kept(source: Any) -> bool:
            return not get_global_source_name(source) and get_local_source_name(source) != "module"

        listed = [guard for guard in self.listed if is_kept(guard.originating_source)]
        return replace(self, listed=listed, key_orders={*filter(is_kept, self.key_orders)})

    def suits_sizes(self, scope: Scope, names: Scope) -> bool:
        """A thousand times faster than `build`."""
        known = {**SYMPY_INTERP, **dynamo._get_closure_vars(), "L": scope, "G": names}
        return all(eval(test, known) for test in self.size_tests)

    def build(self, code: CodeType, scope: Scope, names: Scope) -> Built:
        state = OutputGraphGuardsState(
            local_scope=scope,
            global_scope=names,
            torch_function_mode_stack=torch.overrides._get_current_function_mode_stack(),
            guard_on_key_order=self.key_orders,
            input_source_to_sizes_strides=self.layouts,
            dual_level=forward_ad._current_level,
            functorch_layers=torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters(),
            current_device=_device.CURRENT_DEVICE,
            global_state_guard=GlobalStateGuard(),
            _guards=GuardsSet(OrderedSet(map(replace, self.listed))),
            _aotautograd_guards=[],
            skip_guards_check=True,
            name_of_builtins_dict_key_in_fglobals=self.builtins,
        )
        tests = _ShapeGuardsHelper(self.size_tests)
        sizes = dynamo.ShapeCodeParts(tests, tests, None, True, [])
        return Built(code, OutputGraphCommon(state), shape_code_parts=sizes)


def _is_source(value: object) -> bool:
    return isinstance(value, torch._guards.Source)
