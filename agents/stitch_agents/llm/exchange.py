"""One request to a model's server. Whenever its caller stops waiting, the connection closes."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from stitch_agents.llm.choice import Endpoint
from stitch_agents.llm.faults import BrokenReplyError, SilenceError
from stitch_agents.llm.messages import CancelledError, estimate_tokens

THINKING_SECONDS, STALL_SECONDS = 1800, 180
"""The waits for the first token and for each later one. A model may reason in silence."""
_POLL_SECONDS = 0.2


def connection(endpoint: Endpoint) -> dict[str, Any]:
    """The arguments of an openai client. It would append its paths to a URL's query."""
    url = urlsplit(endpoint.base_url)
    query = dict(parse_qsl(url.query))
    is_azure = "api-version" in query and endpoint.api_key
    return {
        "base_url": url._replace(query="", fragment="").geturl(),
        "default_query": query,
        "default_headers": {"api-key": endpoint.api_key} if is_azure else {},
        "api_key": endpoint.api_key or "none",
        "timeout": openai.Timeout((endpoint.stall_seconds or THINKING_SECONDS) + 1, connect=10),
        "max_retries": 0,
    }


def _parts(content: Any) -> Iterator[tuple[str, str]]:
    """The kind and text of each part. Mistral sends a list, with its reasoning nested inside."""
    if not isinstance(content, list):
        yield "text", content or ""
        return
    for part in content:
        kind = part.get("type", "text")
        yield from ((kind, text) for _, text in _parts(part.get(kind)) if isinstance(text, str))


class Exchange:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._heard = endpoint, time.monotonic()
        self.text, self.characters = "", 0
        """The answer, and the length of all that was said, reasoning included."""
        self.finish: str | None = None
        self.usage: Any = None
        self.has_chunks = False

    def _take(self, chunk: Any, field: str) -> None:
        self.has_chunks = True
        self.usage = chunk.usage or self.usage
        for choice in (chunk.choices or ())[:1]:
            said = getattr(choice, field, None)
            parts = [*_parts(getattr(said, "content", None))]
            self.text += "".join(text for kind, text in parts if kind == "text")
            reasoning = (getattr(said, name, None) for name in ("reasoning_content", "reasoning"))
            self.finish = choice.finish_reason or self.finish
            if count := sum(len(text or "") for text in (*reasoning, *(t for _, t in parts))):
                self.characters += count
                self._heard = time.monotonic()

    async def _receive(self, fields: dict[str, Any]) -> None:
        async with openai.AsyncOpenAI(**connection(self._endpoint)) as api:
            answer = await api.chat.completions.create(**fields)
            if not isinstance(answer, openai.AsyncStream):
                self._take(answer, "message")
                return
            async with answer:
                async for chunk in answer:
                    self._take(chunk, "delta")

    def _check_patience(self) -> None:
        usual = STALL_SECONDS if self.characters else THINKING_SECONDS
        patience = self._endpoint.stall_seconds or usual
        if time.monotonic() - self._heard > patience:
            wait = f"{patience:g} s. The setting stall-seconds can allow longer."
            kind = BrokenReplyError if self.characters else SilenceError
            raise kind(f"stalled: it sent no token for {wait}")

    def run(
        self, fields: dict[str, Any], cancelled: threading.Event, on_tokens: Callable[[int], None]
    ) -> None:
        """What has arrived stays readable if this raises."""

        async def watch() -> None:
            receiving = asyncio.create_task(self._receive(fields))
            while not receiving.done():
                await asyncio.wait([receiving], timeout=_POLL_SECONDS)
                on_tokens(estimate_tokens(self.characters))
                if cancelled.is_set():
                    raise CancelledError
                if not receiving.done():
                    self._check_patience()
            receiving.result()

        asyncio.run(watch())  # which cancels the request as it ends
