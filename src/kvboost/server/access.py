"""Who is asking, and whether they may."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from hmac import compare_digest
from ipaddress import ip_address
from time import perf_counter
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from kvboost.server.settings import Settings, salt_within, tenant_of
from kvboost.server.wire import Refusal


@dataclass(frozen=True)
class Caller:
    tenant: str | None  # a hash of its key
    is_admin: bool
    entered: float = field(default_factory=perf_counter)
    on_leaving: ExitStack = field(default_factory=ExitStack)

    def salt(self, own: str | None) -> str | None:
        return salt_within(self.tenant, own)

    def require_admin(self, what: str) -> None:
        if not self.is_admin:
            raise Refusal(f"{what} needs an admin key, which `--admin-key` sets", 403)


def identify(headers: Headers, settings: Settings, *, needs_key: bool) -> Caller:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    for key in settings.admin_keys + settings.api_keys:
        if any(compare_digest(each.encode(), key.encode()) for each in given):
            return Caller(tenant_of(key), key in settings.admin_keys)
    if not settings.api_keys:
        _refuse_other_sites(headers, settings)
    elif needs_key:
        raise Refusal("the API key is missing or wrong", 401, "invalid_api_key")
    return Caller(None, settings.all_are_admins)


def _refuse_other_sites(headers: Headers, settings: Settings) -> None:
    """A web page can reach a keyless server directly, or by pointing its own name at it."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _is_own(host, settings):
        raise Refusal("this server does not go by that name; add it with --allowed-host", 403)
    allowed = {None, f"http://{host}", f"https://{host}", *settings.cors_origins}
    if origin not in allowed and "*" not in allowed:
        raise Refusal("this server does not serve that origin; add it with --cors-origin", 403)


def _is_own(host: str, settings: Settings) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        known = "localhost", settings.host, *settings.allowed_hosts
        return name in map(str.lower, known) or bool(ip_address(name))
    return False
