"""One revision of a repository on the Hugging Face hub, read file by file.

The hub's client supplies the endpoint, token, proxies and cache. Its own download is not used,
because it throws a partial file away when the process is killed.
"""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.folder import refuse_gguf

FIRST_ANSWER_SECONDS = 8
SILENCE_SECONDS = 30
# Seconds before each further try. Any progress starts the list again.
WAITS = (0.5, 1, 2, 4, 8, 15, 30)
LONGEST_WAIT = 600
LARGEST_IN_GIT = 1 << 27
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")
Advance = Callable[[int], None]


class UnreachableError(ExportError):
    pass


@dataclass(frozen=True)
class RemoteFile:
    """`digest` is the SHA-256 of a large file, and git's hash of a small one.

    The hub gives no size for small files, and it is then 0.
    """

    name: str
    size: int
    digest: str

    def matches(self, path: Path) -> bool:
        if re.fullmatch("[0-9a-f]{64}", self.digest):
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.digest
        if re.fullmatch("[0-9a-f]{40}", self.digest) and path.stat().st_size < LARGEST_IN_GIT:
            content = path.read_bytes()
            forms = (b"blob %d\0" % len(content) + content, content)  # git's, or a mirror's own
            return self.digest in (hashlib.sha1(form).hexdigest() for form in forms)
        return True


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self.revision = "main"
        first_contact = partial(_within_seconds, partial(self._describe, "config.json"))
        if self._persist(first_contact, first=True) is None:
            refuse_gguf(name, self._persist(lambda: huggingface_hub.list_repo_files(name)))
            raise ExportError(f"{name} has no config.json. Name a whole checkpoint.")

    def find(self, name: str) -> RemoteFile | None:
        return self._persist(lambda: self._describe(name))

    def find_shard(self, name: str) -> RemoteFile:
        remote = self.find(name)
        if not (remote and remote.size):
            raise ExportError(f"{self.name} has no {name}. Name a whole checkpoint in safetensors.")
        return remote

    def fetch_any(self, names: Iterable[str], folder: Path) -> None:
        """Those of some small files that the repository has."""
        for name in names:
            (folder / name).unlink(missing_ok=True)
            if remote := self.find(name):
                self.fetch_small(remote, folder / name)

    def complete(self, file: RemoteFile, path: Path, advance: Advance, *, cached: bool) -> None:
        """Downloads what `path` lacks, unless it lies in the hub's cache, and checks it."""
        if not cached:
            self.download(file, path, advance=advance)
        if file.matches(path):
            return
        if cached:
            raise ExportError(
                f"{path.resolve()} in the Hugging Face cache does not match its checksum. "
                "Remove it, and pull again."
            )
        path.unlink()
        raise ExportError(
            f"{file.name} arrived damaged: it does not match its checksum. "
            "Pull again to fetch it anew; the shards before it are done."
        )

    def cached(self, file: RemoteFile) -> Path | None:
        """The file in the user's hub cache, from this revision or any other that shares it."""
        linked = huggingface_hub.try_to_load_from_cache(
            self.name, file.name, revision=self.revision
        )
        folder = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        paths = [Path(linked)] if isinstance(linked, str) else []
        paths += [folder / "blobs" / file.digest] if file.digest.isalnum() else []
        return next((p for p in paths if p.is_file() and file.size in (0, p.stat().st_size)), None)

    def fetch_small(self, file: RemoteFile, path: Path) -> None:
        def attempt() -> bytes:
            url, headers = self._url(file.name), build_hf_headers()
            response = get_session().get(url, headers=headers, timeout=SILENCE_SECONDS)
            hf_raise_for_status(response)
            return bytes(response.content)

        cached = self.cached(file)
        if cached and file.matches(cached):
            path.write_bytes(cached.read_bytes())
            return
        if file.size:  # a tokenizer is large enough to be worth resuming
            self.download(file, path)
        else:
            path.write_bytes(self._persist(attempt))
        if not file.matches(path):
            raise ExportError(
                f"{file.name} arrived damaged: it does not match its checksum. Pull again."
            )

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
        if not (found.etag and found.commit_hash):
            raise httpx.RequestError("what answered is not a hub, and may be a login page or proxy")
        self.revision = found.commit_hash  # so that all files come from one commit
        return RemoteFile(name, found.size or 0, found.etag)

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
            except (ImportError, ValueError) as error:  # from setting a request up
                raise ExportError(
                    f"Cannot download {self.name}: {_first_line(error)}. "
                    "Check the name, HF_TOKEN, HF_ENDPOINT and the proxy variables."
                ) from error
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
    limit = parse_ratelimit_headers(headers)  # which the hub sends with every answer
    if limit and limit.remaining == 0:
        return int(limit.reset_in_seconds)
    asked = headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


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
