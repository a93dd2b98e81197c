"""Middleware that gives each request an id, one log line and a count. It logs no users' text."""

import logging
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from uuid import uuid4

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvboost.results import GenerationResult

log = logging.getLogger("kvboost")

ID_HEADER = "x-request-id"
CLIENT_LEFT = 499  # nginx's status for a request whose client disconnected first
POLLED_ROUTES = "/health", "/metrics", "/v1/stats"  # logged only at the debug level
METHODS = "GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"


@dataclass
class RequestRecord:
    """What the log line of one request will say."""

    id: str = "-"
    key: str = ""  # such as "key 2", by the order in which the keys were given
    status: int = CLIENT_LEFT  # that of its error, even if a stream had begun with 200
    error: str = ""  # the error's code or type, since its message may quote the request
    prompt_tokens: int = 0
    cached_tokens: int = 0
    moved_tokens: int = 0
    generated_tokens: int = 0
    ttft_ms: float = 0
    miss_reasons: set[str] = field(default_factory=set)

    def add(self, result: GenerationResult) -> None:
        self.prompt_tokens += result.prompt_tokens
        self.cached_tokens += result.cached_tokens
        self.moved_tokens += result.moved_tokens
        self.generated_tokens += result.generated_tokens
        self.ttft_ms = self.ttft_ms or result.ttft_ms
        self.miss_reasons |= {result.miss_reason} if result.miss_reason else set()

    def details(self) -> list[str]:
        parts = [self.key, self.error]
        if self.prompt_tokens:
            reuse = f"{self.cached_tokens} cached, {self.moved_tokens} moved"
            parts += [
                f"{self.prompt_tokens} prompt tokens ({reuse})",
                f"miss: {' '.join(sorted(self.miss_reasons))}" if self.miss_reasons else "",
                f"TTFT {self.ttft_ms:.0f} ms",
                f"{self.generated_tokens} generated",
            ]
        return [*filter(None, parts)]


_current: ContextVar[RequestRecord] = ContextVar("request")


def current_request() -> RequestRecord:
    return _current.get(None) or RequestRecord()


def configure_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(level.upper())
    # A stream that is cut has its own line already.
    logging.getLogger("uvicorn.error").addFilter(
        lambda line: "without completing response" not in str(line.msg)
    )


class RequestLog:
    """`count` is called with each request's route and status.

    A gateway gives none. It logs only its own errors, since a replica logs what it forwards.
    """

    def __init__(self, app: ASGIApp, count: Callable[[str, int], object] | None) -> None:
        self._app, self._count = app, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(ID_HEADER, "")
        is_usable = re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII)
        record, start = RequestRecord(given if is_usable else f"req_{uuid4().hex}"), perf_counter()
        MutableHeaders(scope=scope)[ID_HEADER] = record.id  # for a replica, if this is the gateway
        status = CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], MutableHeaders(scope=message)
                headers[ID_HEADER] = headers["request-id"] = record.id  # OpenAI's and Anthropic's
            elif not message.get("more_body") and not record.error:
                record.status = status
            await send(message)

        token = _current.set(record)
        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            _current.reset(token)
            self._finish(scope, record, perf_counter() - start)

    def _finish(self, scope: Scope, record: RequestRecord, seconds: float) -> None:
        route = _route_of(scope)
        if self._count:
            self._count(route, record.status)
        elif not record.error:
            return
        level = logging.DEBUG if route in POLLED_ROUTES else logging.INFO
        level = logging.ERROR if record.status >= 500 else level
        method = scope["method"] if scope["method"] in METHODS else "other"
        details = ", ".join([f"{1000 * seconds:.0f} ms", *record.details()])
        log.log(level, "%s %s %s %d, %s", record.id, method, route, record.status, details)


def _route_of(scope: Scope) -> str:
    """Return the route's template. Any other path is the client's text, and is not shown."""
    if route := scope.get("route"):
        return str(route.path)
    known = getattr(getattr(scope.get("app"), "state", None), "paths", ())
    return str(scope["path"]) if scope["path"] in known else "other"
