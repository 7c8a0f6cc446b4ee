"""One revision of a repository on the Hugging Face hub, read file by file.

The hub's client supplies the endpoint, token, proxies and cache. Its own download is not used,
because it throws a partial file away when the process is killed.
"""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.folder import refuse_gguf

FIRST_ANSWER_SECONDS = 8
SILENCE_SECONDS = 30
# Seconds before each further try. Any progress starts the list again.
WAITS = (0.5, 1, 2, 4, 8, 15, 30)
LONGEST_WAIT = 600
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")
Advance = Callable[[int], None]


class UnreachableError(ExportError):
    pass


@dataclass(frozen=True)
class RemoteFile:
    """`digest` is the SHA-256 of a large file, and git's hash of a small one."""

    name: str
    size: int
    digest: str

    def matches(self, path: Path) -> bool:
        if not re.fullmatch("[0-9a-f]{64}", self.digest):
            return path.stat().st_size == self.size
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.digest


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self.revision = "main"
        found = self._persist(
            lambda: _within_seconds(lambda: self._describe("config.json")), first=True
        )
        if found is None:
            refuse_gguf(name, self._persist(lambda: huggingface_hub.list_repo_files(name)))
            raise ExportError(f"{name} has no config.json. Name a whole checkpoint.")

    def find(self, name: str) -> RemoteFile | None:
        return self._persist(lambda: self._describe(name))

    def cached(self, file: RemoteFile) -> Path | None:
        """The file in the user's hub cache, from this revision or any other that shares it."""
        linked = huggingface_hub.try_to_load_from_cache(
            self.name, file.name, revision=self.revision
        )
        folder = Path(
            huggingface_hub.constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}"
        )
        paths = [Path(linked)] if isinstance(linked, str) else []
        paths += [folder / "blobs" / file.digest] if file.digest.isalnum() else []
        return next((p for p in paths if p.is_file() and p.stat().st_size == file.size), None)

    def download(
        self,
        file: RemoteFile,
        path: Path,
        end: int | None = None,
        advance: Advance = lambda _: None,
    ) -> None:
        """Extends `path` until it holds the file's first `end` bytes, or all of them."""
        path.touch()
        end = file.size if end is None else min(end, file.size)
        self._persist(
            lambda: self._extend(file, path, end, advance), progress=lambda: path.stat().st_size
        )

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)

    def _describe(self, name: str) -> RemoteFile | None:
        try:
            found = huggingface_hub.get_hf_file_metadata(self._url(name), timeout=SILENCE_SECONDS)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404 or isinstance(
                error, errors.RepositoryNotFoundError
            ):
                raise
            return None
        if found.size is None or not (found.etag and found.commit_hash):
            raise UnreachableError("what answered is not a hub, and may be a login page or a proxy")
        self.revision = found.commit_hash  # so that all files come from one commit
        return RemoteFile(name, found.size, found.etag)

    def _extend(self, file: RemoteFile, path: Path, end: int, advance: Advance) -> None:
        held = path.stat().st_size
        if held >= end:
            return
        headers = build_hf_headers()
        headers |= {"Range": f"bytes={held}-{end - 1}", "Accept-Encoding": "identity"}
        request = get_session().stream(
            "GET", self._url(file.name), headers=headers, timeout=SILENCE_SECONDS
        )
        with request as response, path.open("ab") as output:
            hf_raise_for_status(response)
            position = held if response.status_code == 206 else 0  # a mirror may ignore ranges
            for piece in response.iter_bytes():
                advance(output.write(piece[max(0, held - position) : end - position]))
                position += len(piece)
                if position >= end:
                    return
        raise httpx.ReadError("the connection closed early")

    def _persist(
        self, attempt: Callable[[], T], *, first: bool = False, progress: Callable[[], int] = int
    ) -> T:
        """Waits out a busy hub and a broken connection, unless there has never been one."""
        failures, reached = 0, progress()
        while True:
            try:
                return attempt()
            except (httpx.RequestError, httpx.InvalidURL, errors.OfflineModeIsEnabled) as error:
                if first:
                    raise UnreachableError(_first_line(error)) from error
                fault, asked = _first_line(error), 0
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in PASSING_STATUSES:
                    raise ExportError(f"Cannot download {self.name}: {explain(error)}") from error
                fault, asked = f"the hub answered {error.response.status_code}", _asked_wait(error)
            if progress() > reached:
                failures, reached = 0, progress()
            if failures == len(WAITS) or asked > LONGEST_WAIT:
                remedy = (
                    "Set HF_TOKEN for a higher rate limit, or wait"
                    if "429" in fault
                    else "Check the network"
                )
                raise ExportError(
                    f"Cannot download {self.name}: {fault}. {remedy}, and pull again to resume."
                )
            wait = max(asked, WAITS[failures])
            logging.getLogger("gemkiln").warning("Interrupted: %s. Resuming in %g s.", fault, wait)
            time.sleep(wait)
            failures += 1


def explain(error: Exception) -> str:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on huggingface.co and set HF_TOKEN."
    if status in (401, 403):
        return (
            f"the hub refused access ({status}). Check the name, and set HF_TOKEN to a valid "
            "token that may read it."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "no folder or public model has that name. Check it, or set HF_TOKEN."
    reason = _first_line(error.__cause__ or error)
    return f"{reason}. Try again, or bring the checkpoint on a disk and name its folder."


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _asked_wait(error: errors.HfHubHTTPError) -> int:
    headers = error.response.headers
    seconds = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
        r"\bt=(\d+)", headers.get("RateLimit", "")
    )
    return int(seconds[1]) if seconds else 0


def _within_seconds(attempt: Callable[[], T]) -> T:
    """On a thread that can be left behind, since no timeout covers the lookup of a host's name."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(attempt())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(FIRST_ANSWER_SECONDS)
    except TimeoutError:
        raise UnreachableError(f"no answer in {FIRST_ANSWER_SECONDS} s") from None
