"""Authentication: identifies the caller by API key, and protects keyless servers from browsers."""

from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from hmac import compare_digest
from ipaddress import ip_address
from threading import Event
from time import perf_counter
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from kvboost.server.request_log import CLIENT_LEFT
from kvboost.server.settings import Settings, salt_within, tenant_of
from kvboost.server.wire import APIError


@dataclass(frozen=True)
class Caller:
    """The authenticated client of one HTTP request."""

    tenant: str | None  # a hash of the API key; None without a key
    is_admin: bool
    name: str = ""  # of the key, for the log
    entered: float = field(default_factory=perf_counter)  # arrival time, from which TTFT runs
    cleanup: ExitStack = field(default_factory=ExitStack)  # unwound when the request ends
    has_ended: Event = field(default_factory=Event)

    @property
    def owner(self) -> str:
        """The name under which the scheduler gives this caller its share."""
        return self.tenant or ""

    def stop_if_left(self) -> None:
        """Raise if nobody waits for the answer. Long work in a thread calls this now and then."""
        if self.has_ended.is_set():
            raise APIError("the client has disconnected", CLIENT_LEFT)

    def salt(self, cache_salt: str | None) -> str | None:
        """Return the request's cache salt, scoped to this caller's API key."""
        return salt_within(self.tenant, cache_salt)

    def require_admin(self, what: str) -> None:
        if not self.is_admin:
            raise APIError(f"{what} needs an admin key, which `--admin-key` sets", 403)


class Allowance:
    """A limit on something that the open requests of one key hold together."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, Counter[str]()

    def take(self, caller: Caller, amount: int) -> None:
        """Hold `amount` until the caller's request ends, or raise a 429."""
        if self._held[caller.owner] + amount > self._limit:
            raise APIError("this key has too many large requests open", 429, "queue_full")
        self._held[caller.owner] += amount
        caller.cleanup.callback(self._held.subtract, {caller.owner: amount})


def identify(headers: Headers, settings: Settings, *, needs_key: bool) -> Caller:
    """Return the caller that the headers authenticate, or raise a 401 or 403 `APIError`."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    presented = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    for kind, keys in ("admin key", settings.admin_keys), ("key", settings.api_keys):
        for number, key in enumerate(keys, 1):
            if any(compare_digest(candidate.encode(), key.encode()) for candidate in presented):
                return Caller(tenant_of(key), key in settings.admin_keys, f"{kind} {number}")
    if not settings.api_keys:
        _check_host_and_origin(headers, settings)
    elif needs_key:
        raise APIError("the API key is missing or wrong", 401, "invalid_api_key")
    return Caller(None, settings.all_are_admins)


def _check_host_and_origin(headers: Headers, settings: Settings) -> None:
    """Stop web pages from reaching a keyless server, by cross-site request or DNS rebinding."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _is_allowed_host(host, settings):
        raise APIError("the Host header is not allowed; add it with --allowed-host", 403)
    allowed = {None, f"http://{host}", f"https://{host}", *settings.cors_origins}
    if origin not in allowed and "*" not in allowed:
        raise APIError("the request's origin is not allowed; add it with --cors-origin", 403)


def _is_allowed_host(host: str, settings: Settings) -> bool:
    """Return whether a Host header is an IP address or one of the server's configured names."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        known = "localhost", settings.host, *settings.allowed_hosts
        return name in map(str.lower, known) or bool(ip_address(name))
    return False
