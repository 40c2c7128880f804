"""Writes an example-inputs function for a module, from its constructor and its first layer."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stitch_agents.jobs.settings import INPUTS_PREFIX
from stitch_server.lsp.syntax import constructor
from stitch_server.lsp.syntax.constructor import WIDTH, Scope, method, parameters
from stitch_server.lsp.syntax.project import Located, Project

BATCH, LENGTH = 8, 32
MAX_NESTING = 8
_UNPACKING = r"\n *\(?\w+(, *\w+){%d}\)? *= *\w+\.(shape|size\(\))"
_FIRST_SIZES = (
    *("in_features", "in_channels", "num_features", "num_embeddings", "normalized_shape"),
    *("input_size", "embed_dim", "d_model"),
)


@dataclass(frozen=True)
class Draft:
    function: str
    text: str


def _random(*shape: int) -> str:
    return f"torch.randn({', '.join(map(str, (BATCH, *shape)))})"


@dataclass(frozen=True)
class _Module:
    project: Project
    located: Located
    scope: Scope
    is_sequence: bool
    """Whether inputs have a length between their batch and their features."""
    depth: int = 0

    def _features(self, count: int) -> str:
        return _random(LENGTH, count) if self.is_sequence else _random(count)

    def _for_layer(self, kind: str, call: ast.Call) -> str | None:
        given = call.args[1:2] if kind == "GroupNorm" else call.args[:1]
        given += [k.value for k in call.keywords if k.arg in (*_FIRST_SIZES, "num_channels")]
        size = self.scope.evaluate(given[0]) if given else None
        if isinstance(size, list) and all(type(each) is int for each in size) and "Norm" in kind:
            return _random(*size)
        if type(size) is not int:
            return None
        if kind.startswith("Embedding"):
            return f"torch.randint({size}, ({BATCH}, {LENGTH}))"
        if kind in ("Linear", "LayerNorm", "RMSNorm", "BatchNorm1d") or kind.endswith("Cell"):
            return self._features(size)
        if re.match("LSTM|GRU|RNN|MultiheadAttention|Transformer", kind):
            return _random(LENGTH, size)
        if spatial := re.fullmatch(r"(?:Conv|\w+Norm)\w*(\d)d|GroupNorm", kind):
            rank, values = int(spatial[1] or 2), self.scope.values
            side = values.get("img_size") or values.get("image_size")
            side = side if type(side) is int else 28 if (size, rank) == (1, 2) else 32
            return _random(size, *[side] * rank)
        return None

    def _for_own_class(self, inner: Located, call: ast.Call) -> str | None:
        init = method(self.project, inner, "__init__")
        given = dict(zip((p.arg for p, _ in parameters(init)), call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        scope = Scope({name: self.scope.evaluate(value) for name, value in given.items()})
        scope.run(init)
        forward = method(self.project, inner, "forward")
        first = next((parameter.arg for parameter, _ in parameters(forward)), "")
        is_sequence = self.is_sequence or _is_sequence(inner)
        module = _Module(self.project, inner, scope, is_sequence, self.depth + 1)
        return module.for_parameter(forward, first) or module.for_any_layer()

    def _options(self, node: ast.AST) -> Iterator[str | None]:
        if isinstance(node, ast.Call):
            made = self.project.resolve(self.located[0], ast.unparse(node.func))
            if not isinstance(made, str):
                yield self._for_own_class(made, node) if self.depth < MAX_NESTING else None
            elif (kind := made.rpartition(".")[2]) in ("ones", "zeros"):  # a gain or a bias
                yield self._for_layer("LayerNorm", node)
            else:
                yield self._for_layer(kind, node)
        if isinstance(node, ast.Starred):  # as in nn.Sequential(*layers)
            name = ast.unparse(node.value)
            rest = Scope(
                self.scope.values, {k: v for k, v in self.scope.parts.items() if k != name}
            )
            yield replace(self, scope=rest)._for_part(self.scope.parts.get(name))
        for child in ast.iter_child_nodes(node):
            yield from self._options(child)

    def _for_part(self, made: ast.expr | None) -> str | None:
        """What suits the first layer in this expression that says anything of its input."""
        return next(filter(None, self._options(made)), None) if made else None

    def for_parameter(self, forward: ast.FunctionDef | None, name: str) -> str | None:
        calls = (
            [node for node in ast.walk(forward) if isinstance(node, ast.Call)] if forward else []
        )
        for call in sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset)):
            takes_it = any(getattr(n, "id", None) == name for a in call.args for n in ast.walk(a))
            if takes_it and (code := self._for_part(self.scope.parts.get(ast.unparse(call.func)))):
                return code
        return None

    def for_any_layer(self) -> str | None:
        return next(filter(None, map(self._for_part, self.scope.parts.values())), None)


def _is_sequence(located: Located) -> bool:
    return re.search(f"{_UNPACKING % 2}|[Aa]tt(n|ention)", located[1].body) is not None


def _forward_arguments(module: _Module) -> list[str]:
    forward, codes = method(module.project, module.located, "forward"), list[str]()
    needed = [parameter for parameter, default in parameters(forward) if default is None]
    for parameter in needed or [ast.arg("")]:
        if parameter.annotation and ast.unparse(parameter.annotation) in ("int", "float", "bool"):
            codes.append(repr(constructor.guess(parameter.arg, parameter.annotation)))
        elif "mask" in parameter.arg:
            codes.append(f"torch.ones({BATCH}, {LENGTH}, dtype=torch.bool)")
        else:
            is_image = re.search(_UNPACKING % 3, module.located[1].body)
            unknown = _random(WIDTH, LENGTH, LENGTH) if is_image else _random(WIDTH)
            usual = codes[0] if codes else module.for_any_layer() or unknown
            codes.append(module.for_parameter(forward, parameter.arg) or usual)
    return codes


def draft(project: Project, located: Located, *, is_main: bool) -> Draft:
    """`get_inputs()` for the file's main class, if that can do. Raises `SyntaxError`."""
    path, found = located
    needed, lines, scope = constructor.arguments(project, located, is_main=is_main)
    given = ", ".join(_forward_arguments(_Module(project, located, scope, _is_sequence(located))))
    own, init = project.outline(path), method(project, located, "__init__")
    note = "    # Stitch guessed these sizes. It checks and times the module at them.\n"
    body = note + "    import torch\n\n" * (own.names.get("torch") != "torch")
    imports = "".join(f"    {line}\n" for line in lines) + "\n" * bool(lines)

    if is_main and not (init and needed.keys() & {p.arg for p in init.args.kwonlyargs}):
        text = f"def get_inputs():\n{body}    return [{given}]\n"
        if needed and not own.defines("get_init_inputs"):
            values = f"[{', '.join(needed.values())}]  # {', '.join(needed)}"
            text = f"def get_init_inputs():\n{imports}    return {values}\n\n\n{text}"
        return Draft("get_inputs", text)
    by_position = {parameter.arg for parameter in init.args.posonlyargs} if init else set()
    spelled = ", ".join(code if k in by_position else f"{k}={code}" for k, code in needed.items())
    name, returned = INPUTS_PREFIX + found.name, f"{found.name}({spelled}), [{given}]"
    return Draft(name, f"def {name}():\n{body}{imports}    return {returned}\n")
