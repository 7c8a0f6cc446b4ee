"""Who may talk to the server: by which names, from which pages, and with which key."""

import ipaddress
import secrets
import socket
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from gemkiln.server.errors import Refusal


@dataclass(frozen=True)
class Access:
    """`own_token` is for this user's own `gemkiln chat`, and serves as a key."""

    key: str | None = None
    loopback: bool = True
    served_at: str = "localhost"
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    own_token: str = field(default_factory=lambda: secrets.token_urlsafe(32))

    def check_host(self, header: str) -> None:
        """A page elsewhere can point its own name at this machine, and then passes as ours."""
        if not self._is_ours(name := _host_name(header)):
            message = f"This server does not answer to the host {name or header!r:.80}."
            raise Refusal(403, f"{message} Use its address, or start it with --allow-host.")

    def check_origin(self, origin: str | None, host: str) -> None:
        if origin is None or origin in self.origins:
            return
        scheme, _, place = origin.lower().partition("://")
        listed = _host_name(place) in map(_host_name, self.hosts)  # as behind a proxy
        if scheme not in ("http", "https") or not (place == host.lower() or listed):
            message = f"Pages from {origin!r:.80} may not use this server."
            raise Refusal(403, f"{message} To let them, start it with --allow-origin.")

    def check_key(self, authorization: str, api_key: str = "") -> None:
        """`api_key` is the x-api-key header, which Anthropic's clients send."""
        if not self.key or self.is_own(authorization):
            return
        if not (_bears(authorization, self.key) or _bears(f"Bearer {api_key}", self.key)):
            message = (
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY', "
                "or as 'x-api-key: KEY'."
            )
            raise Refusal(401, message, "invalid_api_key")

    def is_own(self, authorization: str) -> bool:
        return _bears(authorization, self.own_token)

    def _is_ours(self, name: str) -> bool:
        if not name:
            return False
        if name in ("localhost", *map(_host_name, (self.served_at, *self.hosts))):
            return True
        try:
            # An address cannot be pointed elsewhere, and behind a router it need not be our own.
            return ipaddress.ip_address(name).is_loopback or not self.loopback
        except ValueError:
            machine = socket.gethostname().lower()
            short = machine.partition(".")[0]
            return not self.loopback and name in (machine, short, f"{short}.local")


def _host_name(header: str) -> str:
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return ""
    plain = parts.netloc == header and "@" not in header
    return (parts.hostname or "").removesuffix(".") if plain else ""


def _bears(authorization: str, secret: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    sent, due = given.strip().encode("latin-1"), secret.encode(errors="surrogateescape")
    return scheme.lower() == "bearer" and secrets.compare_digest(sent, due)
