"""Who may use a server, and how much."""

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

MOST_CHOICES = 128  # prompts times `n`, in one request
MOST_STOPS, LONGEST_STOP = 64, 1000
MOST_TOOLS, LONGEST_SCHEMA = 256, 1 << 18  # characters


@dataclass(frozen=True)
class Settings:
    model: str  # as clients are told
    host: str = "127.0.0.1"
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    cache_mode: GenerationMode = GenerationMode.CHUNK_KV_REUSE
    max_body_bytes: int = 8 << 20
    max_queue: int = 256  # replies, running or waiting
    drain_seconds: int = 60
    adapters: Mapping[str, str] = field(default_factory=dict)  # their paths, by name
    adapter_dir: Path | None = None  # in which each folder is one more

    def __post_init__(self) -> None:
        for key in self.api_keys + self.admin_keys:
            check_key(key)
        if not (is_loopback(self.host) or self.api_keys or self.allow_anonymous):
            raise OptionError(
                f"anyone who can reach {self.host!r} could use this server: give --api-key, or "
                "--allow-anonymous if that is meant"
            )

    @classmethod
    def written(cls, given: Mapping[str, Any]) -> Self:
        """From a deployment's arguments, in which a list may be text with spaces in it."""

        def words(value: Any) -> tuple[str, ...]:
            return checks.texts(value if isinstance(value, list) else str(value).split())

        known: dict[str, checks.Check] = {
            "allow_anonymous": checks.flag,
            "cache_mode": checks.one_of(GenerationMode),
            "max_body_bytes": checks.size,
            "adapters": lambda value: json.loads(checks.json_object(value)),
            "adapter_dir": lambda value: Path(checks.text(value)),
        }
        known |= dict.fromkeys(("model", "host"), checks.text)
        known |= dict.fromkeys(("max_queue", "drain_seconds"), checks.whole(1))
        return cls(
            **{k: checks.checked(k, x, known.get(k, words), secret=True) for k, x in given.items()}
        )

    def adapter_path(self, name: str) -> str | None:
        """The name is only compared, so it cannot lead anywhere else."""
        folders = self.adapter_dir.glob("*/adapter_config.json") if self.adapter_dir else ()
        known = {each.parent.name: str(each.parent) for each in folders} | dict(self.adapters)
        return None if name == self.model else known.get(name)

    @property
    def all_are_admins(self) -> bool:
        return is_loopback(self.host) and not self.api_keys and not self.admin_keys


def tenant_of(key: str) -> str:
    return sha256(key.encode()).hexdigest()


def salt_within(tenant: str | None, own: str | None) -> str | None:
    """A caller's own salt names a namespace within that of its key."""
    return own if tenant is None else json.dumps([tenant, own])


def check_key(key: str) -> None:
    if not key or not all("!" <= each <= "~" for each in key):
        raise OptionError("a key must be printable ASCII, without spaces, and not empty")


def served_name(model: str) -> str:
    """Clients are not told a path."""
    return Path(model).resolve().name if Path(model).exists() else model


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
