"""Keeps finished responses in memory, for `previous_response_id` and references to their items."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from cachetools import LRUCache

from kvboost.server.wire import APIError, Json

MAX_STORED_BYTES = 32 << 20  # for each API key


class ResponseStore:
    """Holds JSON text by tenant and id, and drops the least recently used beyond the limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: dict[str | None, LRUCache[str, str]] = defaultdict(
            lambda: LRUCache(MAX_STORED_BYTES, len)
        )

    def add(self, tenant: str | None, response: Json, inputs: Sequence[Json]) -> None:
        """Store a response with its whole conversation, since earlier responses may be dropped."""
        entries = {item["id"]: {"item": item} for item in response["output"]}
        entries[response["id"]] = {"response": response, "input": inputs}
        self.put(tenant, {key: json.dumps(entry) for key, entry in entries.items()})

    def response(self, tenant: str | None, response_id: str) -> Json:
        """Return a stored "response" and its "input"."""
        entry = self._get(tenant, response_id)
        if "response" not in entry:
            raise APIError("no response with that id is stored", 404, "previous_response_not_found")
        return entry

    def items(self, tenant: str | None, ids: Sequence[str]) -> list[Json]:
        """Return stored output items. Each may be asked for once, which bounds their size."""
        if len(set(ids)) < len(ids):
            raise APIError("the input refers to one item twice")
        entries = [self._get(tenant, key) for key in ids]
        if not all("item" in entry for entry in entries):
            raise APIError("no item with that id is stored; send the item itself", 404)
        return [entry["item"] for entry in entries]

    def delete(self, tenant: str | None, response_id: str) -> None:
        items = self.response(tenant, response_id)["response"]["output"]
        with self._lock:
            for key in (response_id, *(item["id"] for item in items)):
                self._texts[tenant].pop(key, None)

    def texts(self, tenant: str | None, ids: Iterable[str]) -> dict[str, str]:
        """Return the entries that are stored here, for `put` on another replica."""
        with self._lock:
            stored = self._texts[tenant]
            return {key: stored[key] for key in ids if key in stored}

    def put(self, tenant: str | None, texts: Mapping[str, str]) -> None:
        fitting = {key: text for key, text in texts.items() if len(text) <= MAX_STORED_BYTES}
        with self._lock:
            self._texts[tenant].update(fitting)

    def _get(self, tenant: str | None, key: str) -> Json:
        return dict(json.loads(self.texts(tenant, [key]).get(key, "{}")))
