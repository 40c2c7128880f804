"""Names kernels and their parameters for what they are, from the PyTorch that they came from."""

import re
from collections import Counter
from collections.abc import Sequence

import torch

from stitch_compiler.emit.idioms import STATISTICS, idioms, local_name
from stitch_compiler.ir import expr
from stitch_compiler.ir.contractions import Attention, Pack, main_contraction
from stitch_compiler.ir.expr import Load, Op
from stitch_compiler.ir.graph import Compute, Origin, Value
from stitch_compiler.ir.tma_gemm import gemm_of
from stitch_compiler.plan import Step

MAX_WORDS = 3
_ARITHMETIC = re.compile(
    r"[ir]?(add|sub|mul|div|neg|pow|square|and|or|not|eq|ne|lt|le|gt|ge|(new_)?(ones|zeros|full)"
    r"(_like)?|dropout|where|index|cat|arange|diff)"
)
"""Operators that say little about a kernel that has any other."""
_LAYER = re.compile(r"linear|matmul|mm|conv|norm|pool|softmax|embedding|attention")
"""Operators that name a kernel better than the module or function around them does."""
_SHORT_FORMS = {"batch_norm": "bn", "hardtanh": "clamp"}
_HELPERS = {
    "packed": "packed_weight",
    "split_k": "partial_sums",
    "partial": "partials",
    "taps": "weight",
    "weights": "weight",
    "biases": "bias",
}
_STAGE_ROLES = {
    "add_residual": ("residual",),
    "add_normalised": ("residual", "residual_statistics", "residual_gamma"),
    "store_values": ("sum",),
    "take_statistics": ("out_statistics", "gain"),
    "take_moments": ("out_moments",),
    "rotate_heads": ("cos_table", "sin_table"),
}
_VAGUE = ("", "part", "matmul", "conv", "bfloat16", "joined", "widened", "uncut")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")


def _path(name: str) -> list[str]:
    """The words of a dotted name, without the numbers in which repeated layers differ."""
    parts = re.split(r"[.:]", name.partition("@")[0])
    return [word for part in parts if (word := re.sub(r"(_l?\d+)+$|^\d+$", "", part))]


def working(step: Step) -> list[Origin]:
    return [origin for origin in step.origins if not origin.moves_only]


def _common(choices: Sequence[Sequence[str]]) -> list[str]:
    return [name for name in choices[0] if all(name in other for other in choices)]


def _staged_role(node: Compute, value: Value) -> str:
    """What a tensor is to the stages of a GEMM's epilogue, where its own name says less."""
    gemm = gemm_of(node)
    for stage in gemm.stages if gemm else ():
        if value in stage.tensors and stage.function in _STAGE_ROLES:
            return _STAGE_ROLES[stage.function][stage.tensors.index(value)]
    is_gamma = gemm and gemm.stage("take_statistics") and gemm.stages[-1].tensors == [value]
    return "next_gamma" if is_gamma else ""


class Naming:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._makers = {value: step for step in steps for value in step.node.writes}
        origins = {origin for step in steps for origin in working(step)}
        self._module_sizes = Counter(scope for origin in origins for scope in origin.scopes)

    def _source(self, step: Step) -> str | None:
        """The module that is all in this step, or the function that most of it is from."""
        origins = working(step)
        root, *scopes = origins[0].scopes or [None]
        for scope in scopes:
            inside = sum(scope in origin.scopes for origin in origins)
            if root and scope and inside == self._module_sizes[scope] == len(origins):
                family = _snake_case(root.kind).partition("_")[0]  # as in LlamaRMSNorm
                if scope.kind != "Sequential":
                    return _snake_case(scope.kind).removeprefix(f"{family}_")
        functions = Counter(origin.function.strip("_") for origin in origins)
        ((name, count),) = functions.most_common(1)
        is_named = name.isidentifier() and name not in ("forward", "call")
        return name if is_named and 2 * count > len(origins) else None

    def _operation(self, step: Step) -> str:
        assert isinstance(step.node, Compute)
        operators = [origin.operator for origin in working(step)]
        found = idioms(step.node.body)
        renamed = {operator: idiom.name for idiom in found for operator in idiom.operators}
        renamed |= _SHORT_FORMS if len(operators) > 1 else {}
        words = [renamed.get(operator, operator) for operator in operators]
        telling = [word for word in words if not _ARITHMETIC.fullmatch(word)]
        if any(value.hint == "split_k" for value in step.node.reads):
            telling[:1] = ["split_k_reduce"]
        if isinstance(body := step.node.body, Load) and words[1:] and not (body.picks or telling):
            operators = words = []  # a GEMM's epilogue has taken over the arithmetic
        is_unnamed = len(operators) > 2 and not found and not any(map(_LAYER.search, operators))
        if is_unnamed and (source := self._source(step)):
            return source
        if step.node.out.dtype == torch.bool and len(operators) > 1:
            return "mask"
        if len({*telling}) == 1 and words[-1] == "add" and self._residual(step.node):
            telling.append("residual")
        is_cast = any(value.dtype != step.node.out.dtype for value in step.node.reads)
        moves = "cast" if is_cast else "copy"
        return "_".join(list(dict.fromkeys(telling or words))[:MAX_WORDS]) or moves

    def _kernel(self, step: Step) -> str:
        node = step.node
        assert isinstance(node, Compute)
        rope = "rope_" * any(idiom.name == "rope" for idiom in idioms(node.body))
        if isinstance(node.body, Pack):
            return f"{rope}pack_{'weight' if node.out.hint == 'packed' else node.out.hint}"
        if isinstance(main_contraction(node.body), Attention):
            return f"{rope}attention"
        if gemm := gemm_of(node):
            first = gemm.stages[0].function if gemm.stages else ""
            job = self._operation(step)
            if gemm.stage("take_statistics"):
                has_residual = gemm.stage("add_residual") or gemm.stage("add_normalised")
                job = f"linear{'_residual' * bool(has_residual)}_statistics"
            elif node.out.hint == "joined":
                job = "joined_linear" + "_rope" * bool(gemm.stage("rotate_heads"))
            return "norm_" * first.startswith("finish_") + job
        if node.out.hint == "live_keys":
            return "find_live_keys"
        label = self._label(node.out)
        if node.out.is_constant:
            return f"prepare_{label or 'constant'}"
        if node.out.hint == "split_k":
            return f"{self._operation(step)}_split_k"
        is_stage = node.out.hint not in _VAGUE and working(step)
        return self._operation(step) + f"_{label}" * bool(is_stage)

    def kernels(self, users: Sequence[Sequence[Step]]) -> list[str]:
        """A name for the kernel of each list of steps. Layers' names tell alike ones apart."""
        names = [self._kernel(steps[0]) for steps in users]
        counts = Counter(names)

        def layer(steps: Sequence[Step], depth: int) -> str:
            paths = [s.anchor.scopes[-1].path if s.anchor.scopes else "" for s in steps]
            return "".join(_common([["_".join(_path(path)[-depth:])] for path in paths]))

        for name in (name for name, count in counts.items() if count > 1):
            alike = [n for n, other in enumerate(names) if other == name]
            depth = max((1, 2), key=lambda depth: len({layer(users[n], depth) for n in alike}))
            layers = {n: layer(users[n], depth) for n in alike}
            for n in alike if len({*layers.values()}) > 1 else ():
                names[n] = f"{name}_{layers[n]}" if layers[n] not in name else name
        return names

    def _label(self, value: Value) -> str:
        """What a tensor is, by what made it, if that says anything."""
        step = self._makers.get(value)
        if value.role == "state" and value.alias:
            return self._label(value.alias.base)
        if value.role in ("input", "state", "weight"):
            return "" if "[" in value.name else "".join(_path(value.name)[-1:])
        if step is None:
            return self._label(value.alias.base) if value.alias else ""
        statistic = local_name(step.node.body) if isinstance(step.node, Compute) else ""
        if (
            value.hint
            and statistic in STATISTICS
            and not (value.is_helper or value.hint in _HELPERS)
        ):
            return statistic
        if value.hint not in _VAGUE:
            return _HELPERS.get(value.hint, value.hint)
        if value.dtype == torch.bool:
            return "mask"
        origins = working(step)
        last = next((o for o in reversed(origins) if not _ARITHMETIC.fullmatch(o.operator)), None)
        if last is None:
            is_range = origins and origins[0].operator == "arange" and not step.node.reads
            return "positions" if is_range else ""
        layer = _path(last.scopes[-1].path) if last.scopes else []
        if layer and layer == _path(last.name):  # the result of a layer such as `gate_proj`
            return layer[-1]
        return f"{last.operator}_{'table' if value.is_constant else 'out'}"

    @staticmethod
    def _residual(node: Compute) -> Value | None:
        """What is added, just as it is, to the result of a GEMM or a convolution."""
        main = main_contraction(node.body)
        for part in expr.nodes(node.body, lambda part: part is not main) if main else ():
            if isinstance(part, Op) and part.name == "add":
                for operand in part.args:
                    if isinstance(operand, Load) and operand.at == node.at:
                        return None if operand.value.is_constant else operand.value
        return None

    def _roles(self, node: Compute, value: Value) -> list[str]:
        """What to call a parameter, best first."""
        label, loads = self._label(value), expr.loads(node.body)
        if role := _staged_role(node, value):
            return [role, label]
        if value.role == "weight":
            path, is_table = _path(value.name), any(x.picks for x in loads if x.value is value)
            return [label, "_".join(path[-2:-1] if is_table else path[-2:])]
        if value.is_constant or value.is_helper or label in (*STATISTICS, *_HELPERS.values()):
            is_repacked = label == "packed_weight" and not value.is_constant
            return ["packed_operand" if is_repacked else label]
        main = main_contraction(node.body)
        first = main.logits if isinstance(main, Attention) else main
        is_left = first is not None and any(x.value is value for x in expr.loads(first.body))
        picks = (x for load in loads for pick in load.picks for x in expr.loads(pick))
        packs = node.out.hint if isinstance(node.body, Pack) else ""
        roles = [
            ("mask", value.dtype == torch.bool),
            ("q", isinstance(main, Attention) and is_left),
            ("k", packs == "keys"),
            ("v", packs == "values"),
            ("residual", value is self._residual(node) and not is_left),
            (label, value.role in ("input", "state")),
            ("indices", any(load.value is value for load in picks)),
            ("x", not main or is_left),
        ]
        return [*(role for role, fits in roles if fits), label]

    def parameters(self, uses: Sequence[tuple[Compute, Sequence[Value]]]) -> list[str]:
        """For the tensors that a kernel reads. A name must suit every use, and no other tensor."""
        by_use = [[self._roles(node, value) for value in reads] for node, reads in uses]
        choices = [[*filter(None, _common(roles))] for roles in zip(*by_use, strict=True)]
        claims = Counter(name for names in choices for name in {*names})
        spare = (name for name in "xyz" if claims[name] != 1)
        return [
            next((name for name in names if claims[name] == 1), None)
            or next((name for name in names if name != "x"), None)
            or ("weight" if value.is_constant else next(spare, "x"))
            for names, value in zip(choices, uses[0][1], strict=True)
        ]
