"""Keeps the GPU busy under transformers' `generate()`, whose loop waits for it after each token.

The loop stays the library's own, so processors, criteria and sampling run as they always do. It is
only told later that it should stop: it goes on to prepare the next call while the GPU works, and
that call is abandoned, before it has had any effect, if the answer turns out to be yes. The loop
has a place for this, where it skips the rest of a step for `synced_gpus`.
"""

import copy
import functools
import inspect
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from stitch_agents.serving.calls import Served
from stitch_agents.serving.rehearsal import Uncopyable, copy_of
from stitch_agents.serving.repeats import Repeat
from stitch_agents.serving.sampling import Criteria, chained, is_inert, last_length
from stitch_agents.serving.summary import Abandoned, thread
from stitch_compiler.frontends.origins import is_library_file

REHEARSED_TOKENS = 3
"""After so many, a decoder has shown all its signatures."""
_MASKS = ("attention_mask", "decoder_attention_mask")
_FED = {"input_ids", "position_ids", "decoder_input_ids", "decoder_position_ids"}


class _Stop:
    """Stands for the loop's check, and for its answer, which is worked out when it is needed."""

    def __init__(self, check: Any, end: float, is_private: bool, is_undisturbed: bool) -> None:
        """From the length `end` on, a further step might be out of range, and so it waits."""
        self._check, self._end, self.is_private = check, end, is_private
        self.is_undisturbed = is_undisturbed
        self.last: Any = None
        self.repeat: Repeat | None = None
        self._step: tuple[torch.Tensor, torch.Tensor, int] | None = None
        self._copied: torch.cuda.Event | None = None
        self.has_stopped = False

    def __call__(self, unfinished: torch.Tensor, tokens: torch.Tensor, length: int) -> "_Stop":
        if length >= self._end:
            self.has_stopped = self._check(unfinished, tokens, length)
            return self
        if self._check.streamer is not None:
            tokens = tokens.to("cpu", non_blocking=True)
        self._step = unfinished.to("cpu", non_blocking=True), tokens, length
        if unfinished.is_cuda:
            self._copied = self._copied or torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(unfinished.device))
        return self

    def _is_finished(self) -> bool:
        if self._step and self._copied:
            self._copied.synchronize()
        return bool(self._step and not any(self._step[0].tolist()))

    def settle(self) -> None:
        if self._is_finished():
            raise Abandoned

    def __bool__(self) -> bool:
        if self._step:
            self.has_stopped = self._is_finished()
            step, self._step = self._step, None
            if self._check.streamer is not None:
                self._check(*step)
        return self.has_stopped

    def finish(self) -> Any:
        return self._check.finish()


class _Model:
    """What the loop takes for the model."""

    def __init__(self, model: Any, stop: _Stop, length: float = math.inf) -> None:
        self._model, self._stop, self._steps = model, stop, length

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _step(self, inputs: dict[str, Any]) -> Any:
        return self._model(**inputs)

    def catch_up(self) -> Any:
        """Leave the cache as the steps so far would have."""

    def __call__(self, /, **inputs: Any) -> Any:
        thread.doubt = self._stop
        try:
            return self._step(inputs)
        except Abandoned:
            if thread.is_rehearsing:
                raise
            return None
        except Exception:
            if self._stop:  # the streamer gets its last token, and a call too many is no fault
                return None
            raise
        finally:
            thread.doubt = None

    def _update_model_kwargs_for_generation(self, outputs: Any, kwargs: Any, **more: Any) -> Any:
        if outputs is None:
            return kwargs
        return self._model._update_model_kwargs_for_generation(outputs, kwargs, **more)

    def _has_unfinished_sequences(self, *_: Any, **__: Any) -> bool:
        self._steps -= 1
        return self._steps >= 0 and not self._stop.has_stopped

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return False


class _Repeating(_Model):
    """Skips the library's work on the arguments too, while a step is a `Repeat` of the one before.

    That work must be the base class's, which feeds in the last token, counts the positions up and
    extends the mask with ones.
    """

    def __init__(self, model: Any, stop: _Stop) -> None:
        super().__init__(model, stop)
        self._summary = model._compiled_call_impl.backend.summary
        self._seen: deque[tuple[dict[str, Any], Repeat | None]] = deque(maxlen=2)
        self._repeat: Repeat | None = None
        self._fed: dict[str, torch.Tensor] = {}
        self._logits = 0
        """Their place among the program's results."""
        self._kwargs: dict[str, Any] = {}
        """The loop's, as they were for the first repeat."""
        self._ids: torch.Tensor | None = None

    def prepare_inputs_for_generation(self, ids: torch.Tensor, /, **kwargs: Any) -> Any:
        if self._repeat:
            return {"ids": ids}
        return self._model.prepare_inputs_for_generation(ids, **kwargs)

    def _step(self, inputs: dict[str, Any]) -> Any:
        if not (repeat := self._repeat):
            self._stop.repeat = None
            outputs = self._model(**inputs)
            self._seen.append((inputs, self._stop.repeat if self._stop.last else None))
            return outputs
        token = inputs["ids"][:, -1:].clone(memory_format=torch.contiguous_format)
        fed = {k: token if k.endswith("input_ids") else v + 1 for k, v in self._fed.items()}
        with self._summary.counting() as call:
            repeat.run(fed, call, self._stop)
        self._fed, self._ids = fed, inputs["ids"]
        return SimpleNamespace(logits=repeat.results[self._logits])

    def _begin(self, logits: torch.Tensor) -> Repeat | None:
        (before, last), (now, repeat) = self._seen
        if not (last and repeat and before.keys() == now.keys()):
            return None
        changed = {name: value for name, value in now.items() if value is not before[name]}
        masks = [changed.pop(name) for name in _MASKS if name in changed]
        places = [n for n, result in enumerate(repeat.results) if result is logits]
        is_known = changed.keys() <= _FED and all(mask.ndim == 2 for mask in masks)
        if not (is_known and places and repeat.can_go_on()):
            return None
        self._fed, self._logits = changed, places[0]
        return repeat if repeat.follows(last, changed, masks) else None

    def _update_model_kwargs_for_generation(self, outputs: Any, kwargs: Any, **more: Any) -> Any:
        if outputs is None or (self._repeat and self._repeat.can_go_on()):
            return kwargs
        if self._repeat:
            outputs, kwargs = self.catch_up(), self._kwargs
        elif len(self._seen) == 2:
            self._repeat = self._begin(outputs.logits)
        self._kwargs = self._model._update_model_kwargs_for_generation(outputs, kwargs, **more)
        return self._kwargs

    def catch_up(self) -> Any:
        """Runs the Python of the last repeat alone, and gives its outputs."""
        repeat, self._repeat, model = self._repeat, None, self._model
        self._seen.clear()
        if not (repeat and repeat.count):
            return None
        if repeat.count > 1:
            self._kwargs = model._update_model_kwargs_for_generation(
                {}, self._kwargs, model.config.is_encoder_decoder, num_new_tokens=repeat.count - 1
            )
        inputs = model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=1, **self._kwargs
        )
        thread.catching_up = repeat
        try:
            return self._stop.last.function(model, (), inputs | {"return_dict": True})
        finally:
            thread.catching_up = None


def _run(loop: Any, model: _Model, call: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    names = loop.__globals__ | {"StopCheck": lambda _: model._stop}
    own = FunctionType(loop.__code__, names, None, loop.__defaults__, loop.__closure__)
    before, thread.is_generating = thread.is_generating, True
    try:
        return own(model, **call | {"synced_gpus": True}, **kwargs)
    finally:
        thread.is_generating = before
        model.catch_up()


def _rehearse(loop: Any, served: Served, call: dict[str, Any], kwargs: dict[str, Any]) -> None:
    """Run a few steps on copies, in PyTorch, so that their programs are compiled side by side."""
    ids, config = call["input_ids"], copy.copy(call["generation_config"])
    kind = (len(ids), *map(type, kwargs.values()))
    if kind in served.rehearsed:
        return
    served.rehearsed.add(kind)
    config.do_sample = False
    plain = {key: type(call[key])() for key in ("logits_processor", "stopping_criteria")}
    steps = min(REHEARSED_TOKENS, last_length(call["stopping_criteria"]) - ids.shape[-1])
    stop = _Stop(loop.__globals__["StopCheck"](None), 0, is_private=True, is_undisturbed=False)
    model = _Model(served.module, stop, steps)
    with served.backend.summary.rehearsing(), suppress(Abandoned, Uncopyable):
        copied = copy_of(kwargs, served.module)
        _run(loop, model, call | plain | {"generation_config": config}, copied)


def _is_the_librarys(model: Any) -> bool:
    """Whether what runs between a token and the next call is known to have no effects."""
    prepare = inspect.unwrap(model.prepare_inputs_for_generation)
    is_plain = type(model).__call__ is torch.nn.Module.__call__
    return is_plain and is_library_file(
        getattr(getattr(prepare, "__code__", None), "co_filename", "")
    )


def _can_repeat(model: Any, loop: Any, config: Any) -> bool:
    """Whether the loop takes only the logits, and the base class prepares the arguments."""
    methods = (model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation)
    is_base = all(inspect.unwrap(each).__module__ == loop.__module__ for each in methods)
    return is_base and not (config.output_attentions or config.output_hidden_states)


def _looking_ahead(loop: Any) -> Callable[..., Any]:
    signature = inspect.signature(loop)

    @functools.wraps(loop)
    def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        served = model._compiled_call_impl
        if not (isinstance(served, Served) and served.is_whole() and _is_the_librarys(model)):
            return loop(model, *args, **kwargs)
        _, *given = signature.bind(model, *args, **kwargs).arguments.items()
        call = dict(given)
        rest, streamer = call.pop("model_kwargs", {}), call.get("streamer")
        if call.get("synced_gpus"):
            return loop(model, *args, **kwargs)
        _rehearse(loop, served, call, rest)
        is_users = any(getattr(value, "_is_user_defined", False) for value in rest.values())
        is_private = not (is_users or call["generation_config"].return_dict_in_generate)
        # A streamer may look at the user's cache, or end the loop by raising.
        processors, criteria = call["logits_processor"], call["stopping_criteria"]
        end = 0 if is_users and streamer is not None else last_length(criteria)
        parts = (streamer, processors, criteria, *processors, *criteria)
        if is_undisturbed := all(map(is_inert, parts)):
            call["logits_processor"] = chained(processors)
            call["stopping_criteria"] = Criteria(criteria)
        stop = _Stop(loop.__globals__["StopCheck"](streamer), end, is_private, is_undisturbed)
        repeats = is_undisturbed and end and _can_repeat(model, loop, call["generation_config"])
        return _run(loop, (_Repeating if repeats else _Model)(model, stop), call, rest)

    return sample


def look_ahead(model: torch.nn.Module) -> None:
    """Wrap the library's loop, which it looks up in the class. Other models pass through."""
    for kind in {base for part in model.modules() for base in type(part).__mro__}:
        loop = vars(kind).get("_sample")
        is_known = isinstance(loop, FunctionType) and loop.__module__.startswith("transformers.")
        if is_known and "StopCheck" in loop.__code__.co_names:
            kind._sample = _looking_ahead(loop)  # type: ignore[attr-defined]
