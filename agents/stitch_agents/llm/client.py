"""Gets one reply from a model, whatever its server's habits, or says exactly why it could not."""

import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import openai

from stitch_agents.llm.choice import Endpoint
from stitch_agents.llm.dialect import Dialect
from stitch_agents.llm.exchange import Exchange, connection
from stitch_agents.llm.faults import (
    BrokenReplyError,
    CutPromptError,
    Fault,
    SilenceError,
    is_prompt_cut,
    read_fault,
    reply_cap,
)
from stitch_agents.llm.messages import (
    CancelledError,
    ContextOverflowError,
    EndpointError,
    NoReplyError,
    Prompt,
    Reply,
    estimate_tokens,
)

TRIES, SILENT_TRIES = 5, 2
FIRST_WAIT = 1.0
LONGEST_WAIT = 300
FIRST_LIMIT, LEAST_LIMIT, GREATEST_LIMIT = 8192, 1024, 32768
"""Tokens for one reply."""


@dataclass
class _Spent:
    prompt: int = 0
    reply: int = 0


class Client:
    """For any number of threads. `on_retry` hears why each request is sent again."""

    def __init__(
        self,
        endpoint: Endpoint,
        cancelled: threading.Event | None = None,
        on_retry: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._endpoint, self._on_retry = endpoint, on_retry
        self._cancelled = cancelled or threading.Event()
        self._dialects: dict[str, Dialect] = {}
        self._limits: dict[str, int] = {}
        self._caps: dict[str, int] = {}
        self._api = openai.OpenAI(**connection(endpoint))

    def close(self) -> None:
        self._api.close()

    def _explain(self, model: str, cause: str) -> str:
        said = self._endpoint.redact(f"The server at {self._endpoint.address} {cause}")
        return f"{said[:600]} (model {model})"

    def _wait_or_raise(self, model: str, fault: Fault, failures: int) -> None:
        wait = fault.retry_after
        if wait is None:
            wait = FIRST_WAIT * 2 ** (failures - 1) * random.uniform(1, 1.5)
        message = self._explain(model, fault.cause)
        if not fault.is_passing:
            raise EndpointError(message)
        if failures >= TRIES:
            raise EndpointError(f"{message}. That was the last of {TRIES} tries.")
        if wait > LONGEST_WAIT:
            raise EndpointError(f"{message}. It asks for a wait of {wait:.0f} s.")
        self._on_retry(f"{message}. Trying again in {wait:.0f} s.")
        if self._cancelled.wait(wait):
            raise CancelledError

    def _exchange(
        self,
        model: str,
        prompt: Prompt,
        limit: int,
        on_tokens: Callable[[int], None],
        spent: _Spent,
    ) -> Exchange:
        got, characters = Exchange(self._endpoint), len(prompt.system) + len(prompt.user)
        fields = {"model": model, **self._dialects[model].request(prompt, limit)}
        is_charged = True
        try:
            got.run(fields, self._cancelled, on_tokens)
        except openai.APIError:
            is_charged = got.has_chunks
            raise
        finally:
            counted = getattr(got.usage, "prompt_tokens", None) or 0
            spent.prompt += counted or estimate_tokens(characters) * is_charged
            said = getattr(got.usage, "completion_tokens", None)
            spent.reply += said or estimate_tokens(got.characters)
        if not got.has_chunks:  # it may have ignored `stream`
            self._dialects[model] = replace(self._dialects[model], stream=False)
        if is_prompt_cut(characters, counted):
            raise CutPromptError(f"read only {counted} tokens of the prompt. Raise its context.")
        if got.finish == "content_filter":
            raise BrokenReplyError("had its content filter cut the reply.")
        if not got.finish and not (got.usage and got.text):
            raise BrokenReplyError("ended its reply before it was complete.")
        return got

    def complete(
        self, model: str, prompt: Prompt, on_tokens: Callable[[int], None] = lambda _: None
    ) -> Reply:
        """`on_tokens` hears about how long the reply is so far.

        Raises `EndpointError`, of which `ContextOverflowError` is one, or `CancelledError`.
        """
        spent = _Spent()
        try:
            got = self._insist(model, prompt, on_tokens, spent)
        except NoReplyError as error:
            error.tokens = spent.prompt + spent.reply
            raise
        return Reply(got.text, got.finish == "length", spent.prompt, spent.reply)

    def _insist(
        self, model: str, prompt: Prompt, on_tokens: Callable[[int], None], spent: _Spent
    ) -> Exchange:
        limit = self._limits.get(model) or self._endpoint.reply_tokens or FIRST_LIMIT
        may_grow, failures, silences = self._endpoint.reply_tokens is None, 0, 0
        while True:
            dialect = self._dialects.setdefault(model, Dialect())
            try:
                got = self._exchange(model, prompt, limit, on_tokens, spent)
            except CancelledError:
                raise
            except Exception as error:
                fault = read_fault(error)
                message = self._explain(model, fault.cause)
                may_shrink = limit > LEAST_LIMIT and dialect.limit_field
                if fault.is_overflow and may_shrink and not isinstance(error, CutPromptError):
                    limit, may_grow = max(limit // 2, LEAST_LIMIT), False
                    self._on_retry(f"{message}. Asking for {limit} tokens at most.")
                elif fault.is_overflow:
                    raise ContextOverflowError(message) from None
                elif fault.is_refusal and may_shrink and (cap := reply_cap(fault.cause, limit)):
                    limit = self._limits[model] = self._caps[model] = cap
                    self._on_retry(f"{message}. Asking for {limit} tokens at most.")
                elif fault.is_refusal and (plainer := dialect.after(fault.cause, prompt)):
                    self._dialects[model] = plainer
                    self._on_retry(f"{message}. Sending a plainer request.")
                elif (silences := silences + isinstance(error, SilenceError)) == SILENT_TRIES:
                    raise EndpointError(message) from None
                else:
                    failures += 1
                    self._wait_or_raise(model, fault, failures)
                continue
            most = self._caps.get(model, GREATEST_LIMIT)
            if not (got.finish == "length" and may_grow and dialect.limit_field and limit < most):
                return got
            limit = self._limits[model] = most
            self._on_retry(f"The reply was cut short. Asking again, for {limit} tokens at most.")

    def embed(self, model: str, texts: Sequence[str]) -> list[list[float]]:
        failures = 0
        while True:
            try:
                reply = self._api.embeddings.create(
                    model=model, input=list(texts), encoding_format="float"
                )
                if len(reply.data) != len(texts):
                    raise BrokenReplyError(f"gave {len(reply.data)} of {len(texts)} embeddings.")
                return [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
            except Exception as error:
                failures += 1
                self._wait_or_raise(model, read_fault(error), failures)
