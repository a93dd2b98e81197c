"""The socket that a server listens on."""

import socket

from kvboost.errors import OptionError


def listen(host: str, port: int) -> socket.socket:
    """Bind a socket. Call this before a model loads, so that a port in use fails at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise OptionError(f"cannot listen on {host!r}, port {port}: {error}") from None
    # asyncio sets this only on sockets that it creates. Without it, an event can be 40 ms late.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
