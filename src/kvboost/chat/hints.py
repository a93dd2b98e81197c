"""Logs, once each, the hints in requests that have no effect."""

import logging

MAX_LOGGED = 200  # clients choose the names, so their number must be capped
log = logging.getLogger("kvboost")
_logged: set[str] = set()


def log_ignored(what: str) -> None:
    if what not in _logged and len(_logged) < MAX_LOGGED:
        _logged.add(what)
        log.warning("ignoring %s, now and in later requests", what)
