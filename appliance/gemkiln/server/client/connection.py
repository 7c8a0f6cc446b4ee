"""Requests to this user's own server."""

import json
from collections.abc import Generator
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from gemkiln.errors import BusyError, ClosedError, GemkilnError
from gemkiln.server.registry import ServerRecord, find_server

Json = dict[str, Any]
# Many keep-alives long. A reply that is not streamed has none, and is awaited without a limit.
SILENCE_SECONDS = 120
ERRORS = {kind.code: kind for kind in (BusyError, ClosedError)}


class Connection:
    def __init__(self, folder: Path, server: ServerRecord) -> None:
        self.port = server.port
        self._folder, self._manifest = folder, server.manifest

    def result(self, path: str, body: Json | None = None) -> Json:
        [result] = self.messages(path, body)
        return result

    def messages(self, path: str, body: Json | None) -> Generator[Json]:
        """Each event of a stream, or the one body of another response."""
        # Asked anew, as the server may have been killed or restarted since the last request.
        server = find_server(self._folder, self._manifest)
        if server is None:
            raise self.gone()
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
        streamed = bool(body and body.get("stream"))
        patience = SILENCE_SECONDS if streamed else None
        try:
            # Not urllib, which would obey the proxy variables.
            with closing(HTTPConnection(server.host, server.port, patience)) as connection:
                content = None if body is None else json.dumps(body)
                connection.request("POST" if body else "GET", path, content, headers)
                with connection.getresponse() as response:
                    events = (line[6:] for line in response if line.startswith(b"data: {"))
                    sent = events if streamed and response.status == 200 else [response.read()]
                    yield from map(_checked, map(json.loads, sent))
        except (OSError, HTTPException, ValueError) as error:
            raise self.gone() from error

    def gone(self) -> ClosedError:
        return ClosedError(
            f"The server on port {self.port} no longer answers. Start it again, or run this "
            "command with --local."
        )


def _checked(message: Json) -> Json:
    if error := message.get("error"):
        kind = ERRORS.get(error["code"], GemkilnError)
        raise kind(error["message"], code=error["code"], param=error["param"])
    return message
