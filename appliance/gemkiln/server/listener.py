"""Listens, serves, and on SIGTERM finishes what it has begun."""

import asyncio
import ipaddress
import signal
import socket
import time
from types import FrameType

import uvicorn

from gemkiln.errors import GemkilnError
from gemkiln.server.site import Site

# For the page, whose last words are still on their way when its reply has ended.
QUIET_SECONDS = 0.3


def listen(host: str, port: int, key: str | None) -> socket.socket:
    try:
        options = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, target = min(options, key=lambda option: option[0])  # IPv4 before IPv6
        if not (key or ipaddress.ip_address(target[0]).is_loopback):
            raise GemkilnError(
                f"Serving on {host} lets other machines use the model. Add --api-key, "
                "or leave --host out."
            )
        listener = socket.create_server(target, family=family)
        # Connections inherit it. Without it a body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise GemkilnError(
            f"Cannot serve on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from error


def address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    def __init__(self, site: Site, drain_seconds: float) -> None:
        # Nothing is logged, so no prompt can be. An open tab holds a connection for ever, so the
        # end of a shutdown cannot wait for them all.
        config = uvicorn.Config(
            site.app, log_level="critical", access_log=False, timeout_graceful_shutdown=1
        )
        super().__init__(config)
        self._site = site
        self._drain_seconds = drain_seconds
        self._deadline = self._last_busy = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C, or a second SIGTERM, does not wait."""
        if sig != signal.SIGTERM or self._site.traffic.draining:
            super().handle_exit(sig, frame)
            return
        self._site.traffic.draining = True
        self._last_busy = time.monotonic()
        self._deadline = self._last_busy + self._drain_seconds

    async def on_tick(self, counter: int) -> bool:
        if self._site.traffic.draining:
            now = time.monotonic()
            if self._site.traffic.open or self._site.holder.load.running:
                self._last_busy = now
            self.should_exit |= now > min(self._deadline, self._last_busy + QUIET_SECONDS)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, so that a request that is still running gets an error and not a dead connection.
        await asyncio.to_thread(self._site.holder.close)
        await super().shutdown(sockets)
