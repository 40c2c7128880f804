"""Which models the user has chosen. No file in a workspace has a say in that."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import urlsplit

from platformdirs import user_config_path
from pydantic import PositiveInt

from stitch_agents.jobs import JobError, Status
from stitch_agents.jobs.tables import SettingError, Table, check, read_toml

Role = Literal["planner", "coder", "verifier"]
ROLES: tuple[Role, ...] = get_args(Role)

OPENAI = "https://api.openai.com/v1"


@dataclass(frozen=True)
class Endpoint:
    base_url: str = field(repr=False)
    api_key: str = field(default="", repr=False)
    reply_tokens: int | None = None
    """The most for one reply. By default the client starts lower, and grows it when needed."""
    stall_seconds: float | None = None
    """How long the server may send no token. By default, it gets longer for the first."""

    @property
    def address(self) -> str:
        """Without anything in the URL that may be a secret."""
        parts = urlsplit(self.base_url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def redact(self, text: str) -> str:
        for secret in (self.api_key, urlsplit(self.base_url).password):
            # Local servers take placeholders such as "none", which are ordinary words.
            if secret and len(secret) >= 8:
                text = text.replace(secret, "[key]")
        return text


@dataclass(frozen=True)
class Models:
    endpoint: Endpoint
    names: Mapping[Role, str]


def settings_file() -> Path:
    return user_config_path("stitch") / "settings.toml"


def _invalid(message: str, file: Path | None = None) -> JobError:
    return JobError.of(Status.BAD_INPUT, "bad-setting", message, file)


@dataclass(frozen=True)
class _ModelTable(Table):
    """`[model]` in the user's settings. Keys go in the environment, and not here."""

    name: str = ""
    base_url: str = ""
    planner: str = ""
    coder: str = ""
    verifier: str = ""
    reply_tokens: PositiveInt | None = None
    stall_seconds: PositiveInt | None = None


def _own_settings() -> _ModelTable:
    path = settings_file()
    table = read_toml(path, "bad-setting").get("model", {}) if path.exists() else {}
    try:
        return check(_ModelTable, table, "model")
    except SettingError as error:
        hint = " Keys go in OPENAI_API_KEY." if "key" in error.key else ""
        raise _invalid(f"{error}{hint}", path) from None


def choose_endpoint(
    base_url: str | None = None, api_key: str | None = None, reply_tokens: int | None = None
) -> Endpoint:
    own = _own_settings()
    key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or own.base_url).strip()
    if not (url or key):
        raise _invalid("A model is named, but no server. Set OPENAI_BASE_URL or OPENAI_API_KEY.")
    if not (key.isascii() and key.isprintable()):
        raise _invalid("The API key holds a character that no key has. Was it pasted whole?")
    try:
        parts = urlsplit(url or OPENAI)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise _invalid("The base URL must be like http://127.0.0.1:8000/v1.")
    return Endpoint(
        url or OPENAI,
        key,
        reply_tokens or own.reply_tokens,
        own.stall_seconds,
    )


def choose_models(
    model: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    by_role: Mapping[Role, str | None] | None = None,
    reply_tokens: int | None = None,
) -> Models | None:
    """Arguments come first, then the environment, then the user's settings. None if none chose."""
    own = _own_settings()
    general = model or os.environ.get("STITCH_MODEL")
    names = {
        role: (by_role or {}).get(role) or general or getattr(own, role) or own.name
        for role in ROLES
    }
    if not any(names.values()):
        return None
    for role in (role for role, name in names.items() if not name):
        raise _invalid(f"No model is named for the {role}. Set STITCH_MODEL, or pass --model.")
    return Models(choose_endpoint(base_url, api_key, reply_tokens), names)
