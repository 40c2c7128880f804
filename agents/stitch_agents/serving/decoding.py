"""Keeps the GPU busy under transformers' `generate()`, whose loop waits for it after each token.

The loop stays the library's own, so processors, criteria and sampling run as they always do. It is
only told later that it should stop: it goes on to prepare the next call while the GPU works, and
that call is abandoned, before it has had any effect, if the answer turns out to be yes. The loop
has a place for this, where it skips the rest of a step for `synced_gpus`.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from stitch_agents.serving.buffers import separate
from stitch_agents.serving.calls import Served, without_collections
from stitch_agents.serving.rehearsal import Uncopyable, copy_of, same_draws
from stitch_agents.serving.sampling import Criteria, chained, is_inert, last_length
from stitch_agents.serving.stand_ins import LateStop, LookingAhead, Repeating
from stitch_agents.serving.summary import Abandoned, thread
from stitch_compiler.frontends.origins import is_library_file

REHEARSED_TOKENS = 3
"""After so many, a decoder has shown all its signatures."""


def _run(loop: Any, model: LookingAhead, call: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    names = loop.__globals__ | {"StopCheck": lambda _: model.stop}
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
    stop = LateStop(loop.__globals__["StopCheck"](None), 0, is_private=True, is_undisturbed=False)
    model = LookingAhead(served.module, stop, steps)
    with (
        served.backend.summary.rehearsing(),
        same_draws(),
        suppress(Abandoned, Uncopyable),
        without_collections(),  # until the wait for the programs
    ):
        copied = copy_of(kwargs, served.module)
        _run(loop, model, call | plain | {"generation_config": config, "streamer": None}, copied)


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
        processors, criteria = call["logits_processor"], call["stopping_criteria"]
        # A streamer of the user's may change the model, and any may end the loop by raising.
        must_wait = not is_inert(streamer) or (is_users and streamer is not None)
        end = 0 if must_wait else last_length(criteria)
        parts = (streamer, processors, criteria, *processors, *criteria)
        if is_undisturbed := all(map(is_inert, parts)):
            call["logits_processor"] = chained(processors)
            call["stopping_criteria"] = Criteria(criteria)
        stop = LateStop(loop.__globals__["StopCheck"](streamer), end, is_private, is_undisturbed)
        repeats = is_undisturbed and end and _can_repeat(model, loop, call["generation_config"])
        try:
            return _run(loop, (Repeating if repeats else LookingAhead)(model, stop), call, rest)
        finally:
            separate(() if is_private else thread.views)  # the caller may view or save them
            thread.views = ()

    return sample


def look_ahead(model: torch.nn.Module) -> None:
    """Wrap the library's loop, which it looks up in the class. Other models pass through."""
    for kind in {base for part in model.modules() for base in type(part).__mro__}:
        loop = vars(kind).get("_sample")
        if not (isinstance(loop, FunctionType) and loop.__module__.startswith("transformers.")):
            continue
        if "StopCheck" in loop.__code__.co_names:
            kind._sample = _looking_ahead(loop)  # type: ignore[attr-defined]
