"""Server settings: API keys, allowed hosts, adapters and request limits."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self

from kvboost import checks
from kvboost.errors import OptionError
from kvboost.options import GenerationMode

MAX_CHOICES = 128  # prompts times `n`, in one request
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000
MAX_TOOLS, MAX_SCHEMA_LENGTH = 256, 1 << 18  # the lengths are in characters
MAX_JSON_VALUES = 1 << 17  # in a body, besides token ids
MAX_JSON_DELIMITERS = 1_500_000  # commas, brackets and quotes in a body, even inside its strings
MAX_OPEN_BYTES, MAX_OPEN_VALUES = 256 << 20, 1 << 20  # in the bodies of one key's open requests
MAX_EMBEDDING_INPUTS, MAX_TOKENIZED_CHARACTERS = 2048, 1 << 20
LOG_LEVELS = "debug", "info", "warning", "error", "critical"


@dataclass(frozen=True)
class Settings:
    """The configuration of one server. The flags of `kvboost serve` describe its fields."""

    model: str  # the served model name, which clients see
    host: str = "127.0.0.1"
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    cache_mode: GenerationMode = GenerationMode.CHUNK_KV_REUSE
    max_body_bytes: int = 8 << 20
    max_queue: int = 256  # sequences, running or waiting
    drain_seconds: int = 60
    adapters: Mapping[str, str] = field(default_factory=dict)  # LoRA adapter paths, by name
    adapter_dir: Path | None = None  # each subfolder is an adapter that can be loaded by name
    embedding_model: str | None = None
    client_timeout: float = 60  # seconds for which a client may send or read nothing
    stall_seconds: float = 120  # that a step may take before /health fails
    log_level: str = "info"

    def __post_init__(self) -> None:
        for key in self.api_keys + self.admin_keys:
            check_key(key)
        if not (is_loopback(self.host) or self.api_keys or self.allow_anonymous):
            raise OptionError(
                f"anyone who can reach {self.host!r} could use this server: give --api-key, or "
                "--allow-anonymous if that is intended"
            )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build from Ray Serve arguments, in which a list may be a space-separated string."""

        def words(value: Any) -> tuple[str, ...]:
            return checks.texts(value if isinstance(value, list) else str(value).split())

        validators: dict[str, checks.Check] = {
            "allow_anonymous": checks.flag,
            "cache_mode": checks.one_of(GenerationMode),
            "log_level": checks.one_of(LOG_LEVELS),
            "max_body_bytes": checks.size,
            "adapters": lambda value: json.loads(checks.json_object(value)),
            "adapter_dir": lambda value: Path(checks.text(value)),
        }
        validators |= dict.fromkeys(("model", "host", "embedding_model"), checks.text)
        validators |= dict.fromkeys(("client_timeout", "stall_seconds"), checks.seconds)
        validators |= dict.fromkeys(("max_queue", "drain_seconds"), checks.integer(1))
        return cls(
            **{
                k: checks.checked(k, x, validators.get(k, words), secret=True)
                for k, x in arguments.items()
            }
        )

    def adapter_path(self, name: str) -> str | None:
        """Return the path of a registered adapter, or None.

        The name is only looked up, never joined to a path, so it allows no path traversal.
        """
        configs = self.adapter_dir.glob("*/adapter_config.json") if self.adapter_dir else ()
        paths = {config.parent.name: str(config.parent) for config in configs} | dict(self.adapters)
        return None if name == self.model else paths.get(name)

    @property
    def all_are_admins(self) -> bool:
        """Whether every caller is an admin, which holds on loopback with no keys configured."""
        return is_loopback(self.host) and not self.api_keys and not self.admin_keys


def tenant_of(key: str) -> str:
    """Return the tenant id of an API key: its hash, so the key itself is never stored."""
    return sha256(key.encode()).hexdigest()


def salt_within(tenant: str | None, cache_salt: str | None) -> str | None:
    """Scope a cache salt to a tenant, so that different API keys never share a namespace."""
    return cache_salt if tenant is None else json.dumps([tenant, cache_salt])


def check_key(key: str) -> None:
    if not key or not all("!" <= character <= "~" for character in key):
        raise OptionError("a key must be printable ASCII, without spaces, and not empty")


def served_name(model: str) -> str:
    """Return the model name to show clients. A local path is cut to its last component."""
    return Path(model).resolve().name if Path(model).exists() else model


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
