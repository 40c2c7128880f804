"""What transformers' sampling loop is given for its model and its stop check. See `decoding.py`."""

import math
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch

from stitch_agents.serving.repeats import Repeat
from stitch_agents.serving.summary import Abandoned, thread

_MASKS = ("attention_mask", "decoder_attention_mask")
_FED = {"input_ids", "position_ids", "decoder_input_ids", "decoder_position_ids"}


class LateStop:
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

    def __call__(self, unfinished: torch.Tensor, tokens: torch.Tensor, length: int) -> "LateStop":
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


class LookingAhead:
    """What the loop takes for the model."""

    def __init__(self, model: Any, stop: LateStop, length: float = math.inf) -> None:
        self._model, self.stop, self._steps = model, stop, length

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _step(self, inputs: dict[str, Any]) -> Any:
        return self._model(**inputs)

    def catch_up(self) -> Any:
        """Leave the cache as the steps so far would have."""

    def __call__(self, /, **inputs: Any) -> Any:
        thread.doubt = self.stop
        try:
            return self._step(inputs)
        except Abandoned:
            if thread.is_rehearsing:
                raise
            return None
        except Exception:
            if self.stop:  # the streamer gets its last token, and a call too many is no fault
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
        return self._steps >= 0 and not self.stop.has_stopped

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return False


class Repeating(LookingAhead):
    """Skips the library's work on the arguments too, while a step is a `Repeat` of the one before.

    That work must be the base class's, which feeds in the last token, counts the positions up and
    extends the mask with ones.
    """

    def __init__(self, model: Any, stop: LateStop) -> None:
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
            self.stop.repeat = None
            outputs = self._model(**inputs)
            self._seen.append((inputs, self.stop.repeat if self.stop.last else None))
            return outputs
        token = inputs["ids"][:, -1:].clone(memory_format=torch.contiguous_format)
        fed = {k: token if k.endswith("input_ids") else v + 1 for k, v in self._fed.items()}
        with self._summary.counting() as call:
            repeat.run(fed, call, self.stop)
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
            return self.stop.last.function(model, (), inputs | {"return_dict": True})
        finally:
            thread.catching_up = None
