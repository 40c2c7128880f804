"""The original module on the device, and its float64 twin."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stitch_agents.jobs import Precision
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import ModelUnderTest, blaming_input, seed_everything
from stitch_agents.verifier.compare import is_identical
from stitch_agents.verifier.conditioning import condition
from stitch_agents.verifier.interpreter import Interpreter, RoundingToTf32, widen
from stitch_agents.verifier.observation import (
    counting_operators,
    held_tensors,
    laid_out,
    outputs_of,
    peak_memory,
    shares_memory,
)
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.export import Call, Captured
from stitch_compiler.frontends.sizes import Axes, batch_guesses
from stitch_compiler.frontends.tensors import tensor_paths
from stitch_profiles.counting import FlopCounter
from stitch_runtime import abi, baked, trees
from stitch_runtime.requirements import precision_flags


@dataclass(frozen=True)
class Survey:
    """What one run of the reference shows about it."""

    operators: int
    work: float
    """Arithmetic plus elements returned: a rough cost."""
    dtypes: dict[str, torch.dtype]
    devices: dict[str, str]
    """Both of its outputs."""
    changed_arguments: list[str]
    state: list[str]
    """The paths of the module's tensors that a call changes."""
    is_stateful: bool
    returns_views: bool
    """Whether a result shares memory with an argument or with the module."""
    trial_bytes: int = 0
    """A rough guess at the GPU memory that a trial takes, in both processes together."""


def _paths(module: torch.nn.Module) -> list[str]:
    return [paths[0] for paths in tensor_paths(module).values()]


class Reference:
    def __init__(
        self,
        context: Context,
        model: ModelUnderTest,
        captured: Captured | None,
        precision: Precision,
    ) -> None:
        self.model, self.captured = model, captured
        self.device, self.precision, self._seed = context.device, precision, context.seed
        self.module = self._build()
        example = captured.example if captured else model.draw(self.module, context.seed)
        self.example: Call = example.lightened()
        guesses = batch_guesses(self.module, self.example.tensors)
        self.axes: Axes = captured.axes if captured else next(guesses, {})
        self.simulates_tf32 = False
        """On the CPU, for a program whose kernels round as cuDNN may on a GPU."""
        self._twin: torch.nn.Module | None = None
        self._start: Tensors = {}
        self.survey = Survey(0, 0, {}, {}, [], [], is_stateful=False, returns_views=False)

    def _build(self) -> torch.nn.Module:
        return self.model.build(self._seed).to(self.device)

    def draw(self, seed: int) -> list[Tensors]:
        return [call.tensors for call in self.model.examples(self.module, seed)]

    def autocast(self) -> AbstractContextManager[Any]:
        """What stock PyTorch runs under, at this precision."""
        if self.precision == "fast" and not self.model.mode.autocast:
            return torch.autocast(self.device.type, torch.bfloat16)
        return self.model.serving(self.device)

    @contextmanager
    def as_stock(self, *, at_worst: bool = False) -> Iterator[None]:
        """For PyTorch's own error. `at_worst`, convolutions use TF32 wherever they may."""
        may_round = self.device.type == "cuda" and precision_flags() & abi.TF32_CONV
        rounds = self.simulates_tf32 or (at_worst and may_round)
        with self.autocast(), RoundingToTf32() if rounds else nullcontext():
            yield

    def call(self, tensors: Tensors, module: torch.nn.Module | None = None) -> Any:
        call = self.example.with_tensors(tensors)
        returned = (self.module if module is None else module)(*call.args, **call.kwargs)
        if not self.survey.dtypes:
            trees.register_dataclasses(returned)
        return returned

    def take_survey(self, tensors: Tensors) -> None:
        parameters = dict(self.module.named_parameters())
        watched = held_tensors(self.module, (p for p in _paths(self.module) if p not in parameters))
        before = {path: tensor.clone() for path, tensor in watched.items()}
        given = {name: tensor.clone() for name, tensor in tensors.items()}
        counts, peaks = list[int](), list[int]()
        doing = "Calling the module on its example inputs"
        with blaming_input(doing, self.model.target.file), self.model.serving(self.device):
            seed_everything(self._seed)
            with counting_operators(counts):
                returned = self.call(given)
            outputs = outputs_of(returned)
            first = {name: output.clone() for name, output in outputs.items()}
            held = held_tensors(self.module, _paths(self.module))
            seed_everything(self._seed)
            with FlopCounter() as flops, peak_memory(self.device, peaks):
                second = outputs_of(self.call({name: t.clone() for name, t in tensors.items()}))
        state = [
            path
            for path, tensor in held_tensors(self.module, _paths(self.module)).items()
            if path not in parameters
            and not (path in before and is_identical(tensor, before[path]))
        ]
        if self.captured:
            state = [
                p.name for p in self.captured.placeholders.values() if p.kind == "state"
            ] or state
        # Atomic sums differ a little from run to run. State shows as more than that.
        drifts = first.keys() != second.keys() or any(
            out.shape != second[name].shape
            or not torch.allclose(out.double(), second[name].double(), 1e-2, 1e-2, equal_nan=True)
            for name, out in first.items()
            if not out.is_complex()
        )
        changed = [
            name for name, tensor in given.items() if not is_identical(tensor, tensors[name])
        ]
        exchanged = sum(t.nbytes for t in (*first.values(), *given.values()))
        self.survey = Survey(
            counts[0],
            flops.flops.total() + 100 * sum(t.numel() for t in (*first.values(), *given.values())),
            {name: output.dtype for name, output in outputs.items()},
            {name: output.device.type for name, output in outputs.items()},
            [n for n in given if n in changed or (self.captured and n in self.captured.updates)],
            state,
            is_stateful=bool(state) or drifts,
            returns_views=any(shares_memory(out, given | held) for out in outputs.values()),
            # The peak twice in float64 and once in the candidate, and copies of what they exchange.
            trial_bytes=sum(3 * peak + 4 * exchanged for peak in peaks),
        )
        if self.survey.is_stateful:
            self.rebuild()

    def rebuild(self) -> None:
        """Go back to the module's own weights."""
        self.module = self._build()
        self._adopt_weights()

    def condition(self, level: str, typical: Tensors) -> None:
        def run() -> None:
            self.call({name: tensor.clone() for name, tensor in typical.items()})

        with self.model.serving(self.device):
            condition(self.module, level, self.survey.state, run, self._seed)
        self._adopt_weights()

    def _adopt_weights(self) -> None:
        """Take the module as it is now for the start of every trial."""
        self._twin = None
        if self.survey.is_stateful:
            start = self.state() if self.shows_state else self.weights()
            self._start = {name: tensor.clone() for name, tensor in start.items()}

    @property
    def shows_state(self) -> bool:
        """Whether the graph shows all that one call leaves for the next."""
        state = set(self.survey.state)
        return bool(self.captured and state and state <= self.captured.updates.keys())

    @property
    def spreads_unlike_a_gpu(self) -> bool:
        """At a position that is not finite, `grid_sample` gives NaN on a CPU and 0 on a GPU."""
        origins = self.captured.origins.values() if self.captured else ()
        return self.device.type == "cpu" and any("grid_sampler" in o.operator for o in origins)

    def state(self) -> Tensors:
        return held_tensors(self.module, self.survey.state)

    def weights(self) -> Tensors:
        """The `state_dict`, and any state that is kept outside it."""
        entries = {k: v for k, v in self.module.state_dict().items() if isinstance(v, torch.Tensor)}
        return held_tensors(self.module, self.survey.state) | entries

    def restart(self) -> None:
        """A module whose state need not be in tensors is constructed anew."""
        if self.shows_state:
            load_weights(self.module, self._start)
        elif self.survey.is_stateful:
            self.module = load_weights(self._build(), self._start)

    def _observe(self, returned: object, arguments: Tensors, held: Tensors) -> Tensors:
        seen = outputs_of(returned)
        seen |= {f"the argument {name}": arguments[name] for name in self.survey.changed_arguments}
        seen |= {f"self.{path}": tensor for path, tensor in held.items()}
        keep = self.survey.is_stateful or self.survey.returns_views
        return {name: (t.clone() if keep else t).to(self.device) for name, t in seen.items()}

    def _sequence(
        self, module: torch.nn.Module, calls: Iterable[Tensors], seed: int, layout: str
    ) -> list[Tensors]:
        observed = []
        for position, tensors in enumerate(calls):
            given = {name: laid_out(tensor, layout) for name, tensor in tensors.items()}
            seed_everything(seed + position)
            returned = self.call(given, module)
            observed.append(self._observe(returned, given, held_tensors(module, self.survey.state)))
        return observed

    def pytorch(self, calls: Sequence[Tensors], seed: int, layout: str = "dense") -> list[Tensors]:
        """What stock PyTorch does over these calls."""
        self.restart()
        with self.as_stock():
            return self._sequence(self.module, calls, seed, layout)

    def exact(self, calls: Sequence[Tensors], seed: int) -> list[Tensors]:
        """The same in float64."""
        self.restart()
        if self.captured is None or (self.survey.is_stateful and not self.shows_state):
            return self._exact_by_twin(calls, seed)
        interpreter = Interpreter(self.captured, self.module, self.device, exact=True)
        held = held_tensors(self.module, self.survey.state)
        observed = []
        for position, tensors in enumerate(calls):
            seed_everything(seed + position)
            returned, updates = interpreter.call(held | tensors)
            held = {path: updates.get(path, tensor) for path, tensor in held.items()}
            observed.append(
                pytree.tree_map(widen, self._observe(returned, tensors | updates, held))
            )
        return observed

    def _exact_by_twin(self, calls: Sequence[Tensors], seed: int) -> list[Tensors]:
        if self._twin is None or self.survey.is_stateful:
            self._twin = load_weights(self._build(), self.weights()).double()
            for module in self._twin.modules():  # plain tensor attributes are left out of .double()
                vars(module).update(
                    {k: widen(v) for k, v in vars(module).items() if torch.is_tensor(v)}
                )
        observed = self._sequence(self._twin, pytree.tree_map(widen, list(calls)), seed, "dense")
        return [{name: widen(tensor) for name, tensor in seen.items()} for seen in observed]


def load_weights(module: torch.nn.Module, weights: Tensors) -> torch.nn.Module:
    """Through `load_state_dict`, as a user would, and directly for state kept outside it."""
    keys = module.state_dict().keys()
    module.load_state_dict({k: v for k, v in weights.items() if k in keys}, strict=False)
    for path, tensor in held_tensors(module, weights.keys() - keys).items():
        owner, _, name = path.rpartition(".")  # an attribute may be a result that a caller holds
        if isinstance(part := baked.resolve(module, owner), torch.nn.Module) and name in vars(part):
            setattr(part, name, weights[path].to(tensor.device, copy=True))
        elif tensor.shape == weights[path].shape:
            tensor.copy_(weights[path])
    return module
