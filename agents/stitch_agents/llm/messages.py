"""What goes to a model, what comes back, and how that can fail."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prompt:
    system: str
    user: str
    schema: dict[str, Any] | None = None
    """Of the JSON that is wanted. Servers may ignore it, so the text asks for the same."""

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.user}]


@dataclass(frozen=True)
class Reply:
    text: str
    """As it was sent, with any reasoning that the server left in it."""
    is_cut_short: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0
    """Both are estimates if the server gives no count, and cover every try."""

    @property
    def answer(self) -> str:
        return without_reasoning(self.text)


def without_reasoning(text: str) -> str:
    """A chat template may open the block in the prompt, and a reply may end before closing it."""
    after = re.split(r"</(?:think|thinking|reasoning)>", text)[-1]
    return re.split(r"<(?:think|thinking|reasoning)>", after)[0].strip()


def estimate_tokens(characters: int) -> int:
    return -(-characters // 4)


class NoReplyError(Exception):
    tokens = 0
    """What the tries cost all the same, estimated where the server gave no count."""


class EndpointError(NoReplyError):
    """Trying again did not help, or cannot. The message names the status and the cause."""


class ContextOverflowError(EndpointError):
    """The prompt is too long for the model."""


class CancelledError(NoReplyError):
    pass
