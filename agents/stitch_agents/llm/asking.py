"""Puts one question to one role's model, within the budget, and logs it."""

from collections.abc import Callable
from dataclasses import asdict

from stitch_agents.jobs import Finding
from stitch_agents.llm.choice import Models, Role
from stitch_agents.llm.messages import (
    CancelledError,
    ContextOverflowError,
    EndpointError,
    NoReplyError,
    Prompt,
    Reply,
)
from stitch_agents.llm.prompts import BRIEFEST
from stitch_agents.llm.records import StopError
from stitch_agents.llm.session import Session

_DOING = {"planner": "planning", "coder": "writing", "verifier": "reviewing"}


class Asker:
    def __init__(self, session: Session, models: Models) -> None:
        from stitch_agents.llm.client import Client  # openai takes seconds to import

        self._session, self._models = session, models
        self.client = Client(models.endpoint, session.cancelled, self._retrying)

    def _retrying(self, why: str) -> None:
        self._session.log.add("retry", {"message": why})
        self._session.say(why)

    def _complete(self, role: Role, name: str, prompt: Prompt) -> Reply:
        session = self._session

        def count(tokens: int) -> None:
            if session.arriving.get(name) != tokens:
                session.arriving[name] = tokens
                session.say(_DOING[role])

        try:
            return self.client.complete(self._models.names[role], prompt, count)
        except NoReplyError as error:
            if error.tokens:
                session.log.add("unanswered", {"role": role, "tokens": error.tokens})
            raise
        finally:
            session.arriving.pop(name, None)

    def _exchange(self, role: Role, name: str, make: Callable[[int], Prompt]) -> dict[str, object]:
        session, budget = self._session, self._session.options.tokens
        session.check()
        if budget is not None and session.log.tokens >= budget:
            raise StopError("tokens")
        brevity = 0
        while True:
            prompt = make(brevity)
            try:
                reply = self._complete(role, name, prompt)
                break
            except ContextOverflowError as error:
                if (brevity := brevity + 1) > BRIEFEST:
                    raise
                self._retrying(f"{error}. Sending a shorter prompt.")
        model = self._models.names[role]
        return {"role": role, "name": name, "model": model, **asdict(prompt), **asdict(reply)}

    def ask(self, role: Role, name: str, make: Callable[[int], Prompt]) -> Reply | None:
        """`make` gives the prompt at a brevity. None if the model's context holds none of them."""
        session = self._session
        try:
            event = session.log.once(
                "exchange", f"{role} {name}", lambda: self._exchange(role, name, make)
            )
        except ContextOverflowError as error:
            message = f"Even the {role}'s shortest prompt is too long. {error}."
            session.note(Finding("context-overflow", "warning", message))
            return None
        except EndpointError as error:
            message = f"The {role} got no reply. {str(error).rstrip('.')}."
            session.note(Finding("endpoint", "warning", message))
            raise StopError("endpoint") from error
        except CancelledError:
            session.check()
            raise
        return Reply(*(event[k] for k in ("text", "is_cut_short", "prompt_tokens", "reply_tokens")))
