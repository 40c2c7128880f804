"""Reads a failed request: what went wrong, in words, and whether to wait and try again."""

import email.utils
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

import openai

_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum (model|sequence) length|max_new_tokens` must be"
    r"|(prompt|input) is too long|too many (input )?tokens|input token count|request too large",
    re.IGNORECASE,
)
_CAPPED = re.compile(
    r"max_(completion_|output_|new_)?tokens.*(too large|at most|less than|exceed|maximum|>|\[1,)"
    r"|range of max_|maximum.* (output|completion) tokens",
    re.IGNORECASE,
)
_HINTS = {
    401: "Check OPENAI_API_KEY.",
    403: "The key may not use this model.",
    404: "Check the model's name, and that the base URL ends as the server expects, often in /v1.",
}


@dataclass(frozen=True)
class Fault:
    cause: str
    """Completes "The server ..."."""
    is_passing: bool = True
    is_refusal: bool = False
    """The server objects to something in the request."""
    is_overflow: bool = False
    retry_after: float | None = None


class BrokenReplyError(Exception):
    """Its text completes "The server ..."."""


class SilenceError(BrokenReplyError):
    """No first token came. The model may have been reasoning, and would do so again."""


class CutPromptError(BrokenReplyError):
    """The server answered a part of the prompt."""


def is_prompt_cut(characters: int, counted: int) -> bool:
    """Ollama cuts a long prompt to its context, or to half of that, and only its count shows it.

    Contexts are multiples of 1,024, and no tokenizer fits seven characters of code in a token.
    """
    is_round = (counted + 4) % 1024 <= 8
    return counted > 500 and characters > counted * (3.5 if is_round else 7)


def reply_cap(refusal: str, asked: int) -> int | None:
    """The most tokens for a reply, if the refusal says that `asked` is above that."""
    if not _CAPPED.search(refusal):
        return None
    said = refusal.partition(": ")[2]  # without the status
    numbers = (int(digits) for digits in re.findall(r"\d{3,}", said.replace(",", "")))
    return max((number for number in numbers if 500 < number < asked), default=asked // 2)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    date = email.utils.parsedate_tz(value)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else None


def _detail(error: openai.APIError) -> str:
    body = error.body
    said = (body.get("message") or body.get("detail") or body) if isinstance(body, dict) else body
    return " ".join(str(said or "no reason given").split()).rstrip(".")


def read_fault(error: Exception) -> Fault:
    if isinstance(error, BrokenReplyError):
        return Fault(str(error), is_overflow=isinstance(error, CutPromptError))
    if isinstance(error, openai.APITimeoutError):
        return Fault("stalled, and the request timed out.")
    if isinstance(error, openai.APIConnectionError):
        return Fault(f"could not be reached, or dropped the connection: {error.__cause__}.")
    if not isinstance(error, openai.APIError):
        return Fault(f"sent a malformed reply ({type(error).__name__}: {error}).")
    is_overflow = bool(_OVERFLOW.search(str(error.body)))
    if not isinstance(error, openai.APIStatusError):
        return Fault(f"failed in mid-reply: {_detail(error)}.", is_overflow=is_overflow)
    status = error.status_code
    # Waiting ends any other 429, but not one for a request above the whole rate limit.
    is_oversized = "request too large" in str(error.body).lower()
    return Fault(
        f"answered {status} {error.response.reason_phrase}: {_detail(error)}. "
        f"{_HINTS.get(status, '')}".strip(),
        is_passing=(status in (408, 409, 429) or status >= 500)
        and error.code != "insufficient_quota",
        is_refusal=status in (400, 422),
        is_overflow=status == 413 or (is_overflow and (status != 429 or is_oversized)),
        retry_after=_retry_after(error.response.headers),
    )
