"""The original module on the device, and its float64 twin.

It shares a process with the judge. It defines the right answer, so it has nothing to gain there,
and its float64 results, which can be many gigabytes, need not cross a socket.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from stitch_agents.jobs import Precision
from stitch_agents.models.under_test import EXAMPLE_SEED, ModelUnderTest, seed_everything
from stitch_agents.verifier.arithmetic import Arithmetic
from stitch_agents.verifier.conditioning import condition
from stitch_agents.verifier.interpreter import (
    Interpreter,
    RoundingToTf32,
    is_narrowing_cast,
    widen,
)
from stitch_agents.verifier.memo import Memo
from stitch_agents.verifier.observation import held_tensors, laid_out, memory_orders, outputs_of
from stitch_agents.verifier.routing import Routes, Routing
from stitch_agents.verifier.survey import Survey, take_survey
from stitch_agents.verifier.transport.tensors import Tensors
from stitch_compiler.frontends.export import Call, Captured
from stitch_compiler.frontends.sizes import Axes, batch_guesses
from stitch_runtime import abi, paths
from stitch_runtime.record import OLD
from stitch_runtime.requirements import precision_flags
from stitch_runtime.subclasses import plain_tensors

_OWN = "the module's own weights"


def _widened(calls: Iterable[Tensors]) -> list[Tensors]:
    return [{name: widen(tensor) for name, tensor in tensors.items()} for tensors in calls]


class Reference:
    def __init__(
        self,
        model: ModelUnderTest,
        captured: Captured | None,
        precision: Precision,
        device: torch.device,
        memo: Memo,
    ) -> None:
        self.model, self.captured, self.memo = model, captured, memo
        self.version: Hashable = object()
        """Equal only for the very same weights. It belongs in the key of whatever they decide."""
        self._own_version = self.version
        self.device, self.precision = device, precision
        self.module = self._build()
        example = captured.example if captured else model.draw(self.module, EXAMPLE_SEED)
        self.example: Call = example.lightened()
        guesses = batch_guesses(self.module, self.example.tensors)
        self.axes: Axes = captured.axes if captured else next(guesses, {})
        self.simulates_tf32 = frozenset[str]()
        """The needs of a program that the CPU runs, where PyTorch has no TF32."""
        self.routing: Routing | None = None
        """For a program that routes to experts itself, and so can say which it chose."""
        self.keeps_casts = False
        """Whether the float64 run rounds where the graph casts to fewer bits."""
        self._twin: torch.nn.Module | None = None
        self._start: Tensors = {}
        self.survey = Survey()

    def _build(self) -> torch.nn.Module:
        return self.model.build(EXAMPLE_SEED, device=self.device)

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
        rounding = RoundingToTf32(
            self.simulates_tf32 | ({"tf32"} if at_worst and may_round else set())
        )
        with self.autocast(), rounding if rounding.operators else nullcontext():
            yield

    def call(self, tensors: Tensors, module: torch.nn.Module | None = None) -> Any:
        call = self.example.with_tensors(tensors)
        return (self.module if module is None else module)(*call.args, **call.kwargs)

    def take_survey(self, tensors: Tensors) -> None:
        updated = held_tensors(self.module, self.captured.updates if self.captured else ())
        start = {path: tensor.clone() for path, tensor in updated.items()}
        self.survey = take_survey(
            self.model, self.module, self.call, tensors, self.captured, self.device
        )
        if self.shows_state and start.keys() >= {*self.survey.state}:
            self._start = {path: start[path] for path in self.survey.state}
            self.restart()
        elif self.survey.is_stateful:
            self.rebuild()

    def works_as_written(self) -> bool:
        """Whether one call succeeds with gradients on, and with each tensor where it was made."""
        with suppress(Exception, SystemExit), torch.enable_grad():
            module = self.model.build(EXAMPLE_SEED)
            call = self.model.draw(module, EXAMPLE_SEED)
            module(*call.args, **call.kwargs)
            return True
        return False

    def rebuild(self) -> None:
        self.memo.clear()
        self.module = torch.nn.Module()  # the old one's memory is free for the new
        self.module = self._build()
        self._adopt_weights()
        self._own_version = self.version

    def use_own_weights(self) -> None:
        if self.version != self._own_version and not self._recall(_OWN):
            self.rebuild()

    def condition(self, level: str, typical: Tensors, seed: int) -> None:
        """Starts from the module's own weights."""

        def run() -> None:
            self.call({name: tensor.clone() for name, tensor in typical.items()})

        name = (level, seed, *(tensor.shape for tensor in typical.values()))
        if not self._recall(name):
            self.use_own_weights()
            self.restart()
            self._save(_OWN)
            with self.model.serving(self.device):
                condition(self.module, level, self.survey.state, run, seed)
            self._adopt_weights()
            self._save(name)

    def _conditionable(self) -> Tensors:
        """But for the state, which `_start` has."""
        held = plain_tensors((*self.module.named_parameters(), *self.module.named_buffers()))
        return {path: tensor for path, tensor in held.items() if path not in self.survey.state}

    def _save(self, name: Hashable) -> None:
        weights, memo = self._conditionable(), self.memo
        fits = sum(tensor.nbytes for tensor in weights.values()) <= memo.room / 2
        if memo.is_lasting and fits and memo.get(name) is None:
            copies = {path: tensor.clone() for path, tensor in weights.items()}
            memo.offer(name, (self.version, copies, self._start))

    def _recall(self, name: Hashable) -> bool:
        if (saved := self.memo.get(name)) is None:
            return False
        self.version, copies, self._start = saved
        for path, tensor in self._conditionable().items():
            tensor.copy_(copies.get(path, tensor))
        self.restart()
        return True

    def _adopt_weights(self) -> None:
        """Take the module as it is now for the start of every trial."""
        self.version = object()
        if self.survey.is_stateful:
            start = self.state() if self.shows_state else self.weights()
            self._start = {name: tensor.clone() for name, tensor in start.items()}

    @property
    def shows_state(self) -> bool:
        """Whether the graph shows all that one call leaves for the next."""
        state = set(self.survey.state)
        return bool(self.captured and state and state <= self.captured.updates.keys())

    @property
    def is_interpretable(self) -> bool:
        """Whether the graph can stand for the module in a trial.

        One that asks whether a call returned an alias holds only for the example's strides.
        """
        if self.captured is None or (self.survey.is_stateful and not self.shows_state):
            return False
        return all(origin.operator != "aliased" for origin in self.captured.origins.values())

    @property
    def has_narrowing_casts(self) -> bool:
        nodes = self.captured.graph.nodes if self.captured and self.is_interpretable else ()
        return any(map(is_narrowing_cast, nodes))

    def interpreter(self, *, exact: bool) -> Interpreter:
        assert self.captured is not None
        keeps_casts = exact and self.keeps_casts
        return Interpreter(
            self.captured,
            self.module,
            self.device,
            exact=exact,
            keeps_casts=keeps_casts,
            routing=self.routing,
        )

    @property
    def spreads_unlike_a_gpu(self) -> bool:
        """At a position that is not finite, `grid_sample` gives NaN on a CPU and 0 on a GPU."""
        origins = self.captured.origins.values() if self.captured else ()
        return self.device.type == "cpu" and any("grid_sampler" in o.operator for o in origins)

    @property
    def attends(self) -> bool:
        origins = self.captured.origins.values() if self.captured else ()
        return any("softmax" in o.operator or "attention" in o.operator for o in origins)

    def state(self) -> Tensors:
        return held_tensors(self.module, self.survey.state)

    def weights(self) -> Tensors:
        """The `state_dict`, and any state that is kept outside it."""
        entries = plain_tensors(self.module.state_dict())
        return held_tensors(self.module, self.survey.state) | entries

    def restart(self) -> None:
        """A module whose state need not be in tensors is constructed anew."""
        if self.shows_state:
            load_weights(self.module, self._start)
        elif self.survey.is_stateful:
            self.module = load_weights(self._build(), self._start)

    @property
    def _overwritten(self) -> list[str]:
        """The state that `forward` writes to and then replaces."""
        updates = self.captured.updates if self.captured else {}
        return [path for path in self.survey.state if path + OLD in updates]

    def _observe(self, returned: object, arguments: Tensors, held: Tensors) -> Tensors:
        seen = outputs_of(returned)
        seen |= {f"the argument {name}": arguments[name] for name in self.survey.changed_arguments}
        seen |= {f"self.{path}": tensor for path, tensor in held.items()}
        keep = self.survey.is_stateful or self.survey.returns_views
        return {name: (t.clone() if keep else t).to(self.device) for name, t in seen.items()}

    def _sequence(
        self, module: torch.nn.Module, calls: Iterable[Tensors], seed: int, layout: str
    ) -> list[Tensors]:
        observed, orders = [], memory_orders(self.example.tensors)
        for position, tensors in enumerate(calls):
            given = {name: laid_out(t, layout, orders[name]) for name, t in tensors.items()}
            seed_everything(seed + position)
            olds = {p + OLD: t for p, t in held_tensors(module, self._overwritten).items()}
            returned = self.call(given, module)
            held = held_tensors(module, self.survey.state)
            observed.append(self._observe(returned, given, held | olds))
        return observed

    def pytorch(
        self, calls: Sequence[Tensors], seed: int, layout: str = "dense", *, plain: bool = False
    ) -> list[Tensors]:
        """What stock PyTorch does over these calls. If `plain`, with no rounding added to it."""
        self.restart()
        with self.model.serving(self.device) if plain else self.as_stock():
            return self._sequence(self.module, calls, seed, layout)

    def graph(
        self,
        calls: Sequence[Tensors],
        seed: int,
        *,
        exact: bool = False,
        plain: bool = False,
        routes: Sequence[Routes] = (),
    ) -> list[Tensors]:
        """The same by the captured graph: in float64 if `exact`, or else as `pytorch` runs."""
        self.restart()
        interpreter = self.interpreter(exact=exact)
        held = held_tensors(self.module, self.survey.state)
        observed = []
        with nullcontext() if exact or plain else self.as_stock():  # it has autocast's casts
            for position, tensors in enumerate(calls):
                seed_everything(seed + position)
                interpreter.routes = routes[position] if routes else {} if exact else None
                returned, updates = interpreter.call(held | tensors)
                held = {path: updates.get(path, tensor) for path, tensor in held.items()}
                olds = {path + OLD: updates[path + OLD] for path in self._overwritten}
                observed.append(self._observe(returned, tensors | updates, held | olds))
        return _widened(observed) if exact else observed

    def twin(self, calls: Sequence[Tensors], seed: int, layout: str) -> list[Tensors]:
        """The same by a copy of the module that is cast to float64."""
        return _widened(self._sequence(self._restarted_twin(), _widened(calls), seed, layout))

    def twin_is_alike(self, calls: Sequence[Tensors], seed: int, layout: str) -> bool:
        """A module may ask for its type, as through `finfo`, and draws differ between types."""
        self.restart()
        with self.model.serving(self.device), Arithmetic() as own:
            self._sequence(self.module, calls, seed, layout)
        twin, wide = self._restarted_twin(), _widened(calls)
        with Arithmetic() as twins:
            self._sequence(twin, wide, seed, layout)
        return bool(own.is_like(twins))

    def _restarted_twin(self) -> torch.nn.Module:
        self.restart()
        if self._twin is None or self.survey.is_stateful:
            self._twin = load_weights(self._build(), self.weights()).double()
            for module in self._twin.modules():  # plain tensor attributes are left out of .double()
                vars(module).update(
                    {k: widen(v) for k, v in vars(module).items() if torch.is_tensor(v)}
                )
        else:
            load_weights(self._twin, self.weights())
        return self._twin


def load_weights(module: torch.nn.Module, weights: Tensors) -> torch.nn.Module:
    """Through `load_state_dict`, as a user would, and directly for state kept outside it."""
    keys = module.state_dict().keys()
    module.load_state_dict({k: v for k, v in weights.items() if k in keys}, strict=False)
    for path, tensor in held_tensors(module, weights.keys() - keys).items():
        owner, _, name = path.rpartition(".")  # an attribute may be a result that a caller holds
        if isinstance(part := paths.resolve(module, owner), torch.nn.Module) and name in vars(part):
            setattr(part, name, weights[path].to(tensor.device, copy=True))
        elif tensor.shape == weights[path].shape:
            tensor.copy_(weights[path])
    return module
