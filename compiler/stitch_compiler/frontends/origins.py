"""Names each node of a captured graph after its submodule, and finds the line that ran it."""

import dis
import inspect
import operator
import re
import sysconfig
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import FrameType

import torch
from torch import fx

from stitch_compiler.ir.graph import Origin, Scope
from stitch_runtime.subclasses import is_wrapper

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.*)')
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_TORCH = str(Path(torch.__file__).parent) + "/"
_OURS = re.compile(r"/stitch_(agents|compiler|profiles|runtime)/")
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_COPIES = {
    *("clone", "contiguous", "copy", "copy_", "_to_copy", "to", "type_as", "lift_fresh_copy"),
    *("_unsafe_view", "detach", "detach_", "set_", "_foreach_copy_"),
}
_FAMILIAR = {"_native_batch_norm_legit_no_training": "batch_norm", "_to_copy": "to"}


def is_library_file(file: str) -> bool:
    """Packages may also be the user's own site's, or the system's under a virtual environment."""
    return file.startswith((*_LIBRARIES, _TORCH, "<")) or bool(_INSTALLED.search(file))


def is_torch_file(file: str) -> bool:
    return file.startswith(_TORCH)


def is_users_file(file: str) -> bool:
    return not (is_library_file(file) or _OURS.search(file))


@cache
def is_model_file(file: str) -> bool:
    """Whether it is the user's or a library's, and not torch's, Python's or Stitch's own."""
    is_installed = "-packages/" in file and not (is_torch_file(file) or _OURS.search(file))
    return is_installed or is_users_file(file)


def moves_only(op: torch._ops.OpOverload) -> bool:
    """Whether the operator only views or copies data."""
    return op.is_view or op.overloadpacket.__name__ in _COPIES


@cache
def is_random(op: torch._ops.OpOverload) -> bool:
    """Whether the operator is a draw. Attention and recurrent layers merely may use dropout."""
    arguments = {argument.name for argument in op._schema.arguments}
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    return seeded and arguments.isdisjoint({"dropout_p", "dropout"})


def user_frame(frames: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost frame in the user's own code, or else in a library other than torch."""
    innermost_first = [frame for frame in frames if is_model_file(frame[0])][::-1]
    own = (frame for frame in innermost_first if is_users_file(frame[0]))
    return next(own, None) or next(iter(innermost_first), None)


def _passes_on(frame: FrameType) -> bool:
    """Whether it takes `*args, **kwargs` and is making a call with `*`, as a decorator does."""
    code = frame.f_code
    takes_any = code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS
    return takes_any and dis.opname[code.co_code[frame.f_lasti]] == "CALL_FUNCTION_EX"


def model_frames(innermost: FrameType | None, outside: FrameType | None) -> list[FrameType]:
    """The model's frames that `outside` called, outermost first, without those of decorators."""
    frames, frame = list[FrameType](), innermost
    while frame and frame is not outside:
        if is_model_file(frame.f_code.co_filename) and "__torch_" in frame.f_code.co_name:
            frames = []  # a tensor subclass's code is part of the operator
        elif is_model_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return [frame for frame in frames[::-1] if not _passes_on(frame)] or frames[::-1]


def stack_trace(frames: Iterable[FrameType]) -> str:
    """For a node. PyTorch's own has only functions named `forward`, and so misses their helpers."""
    lines, function = [], ""
    for frame in frames:
        code = frame.f_code
        # A comprehension or a lambda counts as part of the function that calls it.
        function = function if code.co_name.startswith("<") else code.co_name
        lines.append(f'File "{code.co_filename}", line {frame.f_lineno}, in {function}')
    return "\n".join(lines)


def _operator_name(node: fx.Node) -> str:
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.name)
    return _FAMILIAR.get(name, name).strip("_")


def _scopes(node: fx.Node) -> tuple[Scope, ...]:
    stack = node.meta.get("nn_module_stack", {}).values()
    return tuple(Scope(re.sub(r"@\d+", "", path), kind.rpartition(".")[2]) for path, kind in stack)


def _base_name(node: fx.Node, module: torch.nn.Module) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", "")
    path = re.sub(r"@\d+", "", path)
    try:
        part = module.get_submodule(path)
        has_parts = part._modules or any(map(is_wrapper, part._parameters.values()))
        is_layer = str(kind).startswith("torch.nn.") and not has_parts
    except AttributeError:
        is_layer = False
    return path if is_layer and path else f"{path}.{_operator_name(node)}".lstrip(".")


def name_nodes(
    graph: fx.Graph, module: torch.nn.Module, taken: set[str], default: tuple[str, int]
) -> dict[fx.Node, Origin]:
    """An origin for each node that makes tensors. Names are unique, and not among `taken`."""
    origins: dict[fx.Node, Origin] = {}
    counts: dict[str, int] = {}

    def unique(base: str) -> str:
        name = base
        while name in taken:
            counts[base] = counts.get(base, 1) + 1
            name = f"{base}_{counts[base]}"
        taken.add(name)
        return name

    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is operator.getitem and node.args[0] in origins:
            whole = origins[node.args[0]]
            name = unique(f"{whole.name}.{node.args[1]}") if node.args[1] else whole.name
            origins[node] = replace(whole, name=name, moves_only=True)
        elif isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            frames = _FRAME.findall(node.meta.get("stack_trace") or "")
            file, line, function = frames[-1] if frames else (*default, "forward")
            own = [(path, int(number)) for path, number, _ in frames if is_users_file(path)]
            origins[node] = Origin(
                unique(_base_name(node, module)),
                _operator_name(node),
                file,
                int(line),
                isinstance(node.target, torch._ops.OpOverload) and moves_only(node.target),
                function,
                _scopes(node),
                own[-1] if own and not is_users_file(file) else None,
            )
    return origins
