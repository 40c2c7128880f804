"""Checks that a module is still the one that was compiled: in full once, and then cheaply."""

from operator import attrgetter, is_
from typing import Any

import torch
from torch.nn.modules import module as hook_tables

from stitch_runtime import baked, hooks
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.record import Record

_version = attrgetter("_version")
_requires_grad = attrgetter("requires_grad")
_address = torch.Tensor.data_ptr


class Snapshot:
    """A module that matched its record, and every slot that would have to change to end that.

    The slots are kept in flat lists, so that comparing them is a few loops in C. None of them
    refers to the module itself, which is therefore freed as soon as its user drops it.
    """

    def __init__(self, module: torch.nn.Module, record: Record) -> None:
        self._slots: dict[tuple[int, Any], tuple[dict[Any, Any], Any, Any]] = {}
        self._own: dict[str, Any] = {}
        self._mutable: list[tuple[Any, str]] = []
        self._items: list[tuple[list[Any], int, Any]] = []
        self._hooks: list[dict[int, Any]] = []
        self._tables: list[dict[Any, Any]] = []
        for class_name, values, paths in record.modules:
            for path in paths:
                self._check_module(module, path, class_name, values)
        for path, values in record.globals.items():
            variables = baked.namespace(baked.resolve(module, path))
            for name, expected in values.items():
                self._check_value(module, variables, name, expected, f"the global {name}")
        for paths in record.ties:
            if len({id(self.follow(module, module, path)) for path in paths}) > 1:
                raise NotCompiledError(f"{' and '.join(paths)} are no longer one tensor")
        if any(self._hooks):
            raise NotCompiledError("an inner module has forward hooks")

    def _check_module(
        self, root: torch.nn.Module, path: str, class_name: str, values: dict[str, str]
    ) -> None:
        module = self.follow(root, root, path)
        if path and not isinstance(module, torch.nn.Module):
            raise NotCompiledError(f"{path} is no longer a module")
        if module._modules:
            self._tables.append(module._modules)
        if path:
            if type(module).__name__ != class_name or "forward" in vars(module):
                raise NotCompiledError(f"{path} is no longer the {class_name} that was compiled")
            self._slots[id(vars(module)), "forward"] = (vars(module), "forward", None)
            if not self._hooks:
                self._hooks.append(hook_tables._global_forward_hooks)
                self._hooks.append(hook_tables._global_forward_pre_hooks)
            self._hooks.append(module._forward_hooks)
            if hooks.KEY not in values:
                self._hooks.append(module._forward_pre_hooks)
        for name, expected in values.items():
            where = f"{path}.{name}".lstrip(".")
            if name == "_modules":  # a container, whose children all run
                if str(len(self.follow(root, module, name))) != expected:
                    raise NotCompiledError(f"{path or 'the module'} has other children")
            elif name == hooks.KEY:
                self._check_hooks(module, path, expected)
            elif name == "training" and str(module.training) != expected:
                mode = "training mode: call .eval()" if module.training else "eval mode"
                raise NotCompiledError(f"{path or 'the module'} is in {mode}")
            else:
                self._check_value(root, module, name, expected, where)

    def _check_hooks(self, module: torch.nn.Module, path: str, expected: str) -> None:
        if hooks.describe(module) != expected:
            raise NotCompiledError(f"{path} has other forward hooks than {expected}")
        self._tables.append(table := module._forward_pre_hooks)
        self._slots |= {(id(table), key): (table, key, hook) for key, hook in table.items()}

    def _check_value(
        self, root: torch.nn.Module, owner: object, path: str, expected: str, where: str
    ) -> None:
        value = self.follow(root, owner, path)
        if (actual := baked.describe(value)) != expected:
            raise NotCompiledError(f"{where} is {actual}, and was compiled as {expected}")
        if isinstance(value, list | dict | set):
            self._mutable.append((value, expected))

    def follow(self, root: torch.nn.Module, owner: object, path: str) -> Any:
        """The value at `path`, with every slot on the way watched from now on."""
        value = owner
        for container, key, value in baked.walk(owner, path):
            if container is vars(root):
                self._own[key] = container.get(key)
            elif isinstance(container, dict):
                self._slots[id(container), key] = (container, key, container.get(key))
            elif isinstance(container, list):
                self._items.append((container, key, value))
        return value

    def seal(self, module: torch.nn.Module, weights: list[torch.Tensor], state: list[Any]) -> None:
        """Start watching. `state` holds the tensors that each call changes."""
        # A training-mode BatchNorm updates its statistics without a new version, but counts the
        # batch in a buffer that the program never reads. So all buffers are watched.
        changing = set(map(id, state))
        watched = {id(t): t for t in (*weights, *module.buffers()) if id(t) not in changing}
        self._weights = weights
        self._addresses = list(map(_address, weights))
        self._versioned = [t for t in watched.values() if not t.is_inference()]
        self._versions = list(map(_version, self._versioned))
        self._containers, self._keys, self._values = (
            [slot[column] for slot in self._slots.values()] for column in range(3)
        )
        self._lengths = list(map(len, self._tables))

    def holds(self, module: torch.nn.Module) -> bool:
        """Whether the module is as it was, weights included."""
        return (
            all(map(is_, map(vars(module).get, self._own), self._own.values()))
            and all(map(is_, map(dict.get, self._containers, self._keys), self._values))
            and not any(self._hooks)
            and list(map(len, self._tables)) == self._lengths
            and all(baked.describe(value) == expected for value, expected in self._mutable)
            and all(i < len(items) and items[i] is item for items, i, item in self._items)
            and list(map(_version, self._versioned)) == self._versions
            and not self.weights_moved()
        )

    def weights_moved(self) -> bool:
        return list(map(_address, self._weights)) != self._addresses

    def wants_gradients(self) -> bool:
        return any(map(_requires_grad, self._weights))


def differences(module: torch.nn.Module, record: Record) -> str | None:
    """Why the module could not run the program, whichever mode it is in now."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = bool(record.served.get("training"))
        Snapshot(module, record)
    except NotCompiledError as cause:
        return str(cause)
    finally:
        for part, training in modes.items():
            part.training = training
    return None
