"""One revision of a repository on the Hugging Face hub, read file by file.

The hub's client supplies the endpoint, token, proxies, cache and backoff. Its own download is not
used: it takes whole files, and throws a partial one away when the process is killed.
"""

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, httpx

from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.folder import refuse_gguf
from gemkiln_export.hub.ranges import SILENCE_SECONDS, RangeReader
from gemkiln_export.hub.refusals import PASSING_STATUSES, explain, first_line

FIRST_ANSWER_SECONDS = 8
LARGEST_IN_GIT = 1 << 27
NETWORK_ERRORS = (httpx.RequestError, httpx.InvalidURL, errors.OfflineModeIsEnabled)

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

    @property
    def sha256(self) -> str | None:
        return self.digest if re.fullmatch("[0-9a-f]{64}", self.digest) else None

    def matches(self, path: Path) -> bool:
        if self.sha256:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.digest
        if re.fullmatch("[0-9a-f]{40}", self.digest) and path.stat().st_size < LARGEST_IN_GIT:
            content = path.read_bytes()
            forms = (b"blob %d\0" % len(content) + content, content)  # git's, or a mirror's own
            return self.digest in (hashlib.sha1(form).hexdigest() for form in forms)
        return True


class Repository:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision or "main"
        self._ranges = RangeReader()
        with self._explained():
            _within_seconds(self._make_contact)

    @property
    def has_ranges(self) -> bool:
        return self._ranges.has_ranges

    def require_checkpoint(self) -> None:
        if not self.find("config.json"):
            with self._explained():
                refuse_gguf(self.name, huggingface_hub.list_repo_files(self.name))
            raise ExportError(f"{self.name} has no config.json. Name a whole checkpoint.")

    def find(self, name: str) -> RemoteFile | None:
        with self._explained():
            return self._describe(name, retry=True)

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

    def complete(self, file: RemoteFile, path: Path, advance: Advance) -> None:
        """Downloads what `path` lacks, or links it to the hub's cache, and checks it."""
        cached = self.cached(file)
        if cached or path.is_symlink():
            path.unlink(missing_ok=True)
        if cached:
            path.symlink_to(cached)
        else:
            self.download(file, path, advance=advance)
        if not file.matches(path):
            path.unlink()
            raise damaged(file, cached)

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
        cached = self.cached(file)
        if cached and file.matches(cached):
            path.write_bytes(cached.read_bytes())
            return
        if file.size:  # a tokenizer is large enough to be worth resuming
            self.download(file, path)
        else:
            with self._explained():
                response = http_backoff(
                    "GET", self._url(file.name), headers=build_hf_headers(), timeout=SILENCE_SECONDS
                )
                hf_raise_for_status(response)
            path.write_bytes(response.content)
        if not file.matches(path):
            raise damaged(file, None)

    def download(
        self,
        file: RemoteFile,
        path: Path,
        end: int | None = None,
        advance: Advance = lambda _: None,
    ) -> None:
        """Extends `path` until it holds the file's first `end` bytes, or all of them."""
        end = file.size if end is None else min(end, file.size)
        with path.open("ab", buffering=0) as output:
            for content in self.read(file, output.tell(), end):
                advance(output.write(content))

    def read(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        with self._explained():
            yield from self._ranges.read(self._url(file.name), start, end)

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)

    def _make_contact(self) -> None:
        """Tries only once, so that a machine with no network is told at once."""
        try:
            self._describe("config.json", retry=False)
        except NETWORK_ERRORS as error:
            raise UnreachableError(first_line(error)) from error
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in PASSING_STATUSES:
                raise

    def _describe(self, name: str, *, retry: bool) -> RemoteFile | None:
        try:
            found = huggingface_hub.get_hf_file_metadata(
                self._url(name), timeout=SILENCE_SECONDS, retry_on_errors=retry
            )
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404 or isinstance(
                error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            ):
                raise
            return None
        if not (found.etag and found.commit_hash):
            raise httpx.RequestError("what answered is not a hub, and may be a login page or proxy")
        self.revision = found.commit_hash  # so that all files come from one commit
        return RemoteFile(name, found.size or 0, found.etag)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        cannot = f"Cannot download {self.name}"
        try:
            yield
        except NETWORK_ERRORS as error:
            raise ExportError(
                f"{cannot}: {first_line(error)}. Check the network, and pull again to resume."
            ) from error
        except errors.HfHubHTTPError as error:
            raise ExportError(f"{cannot}: {explain(error)}") from error
        except (ImportError, ValueError) as error:  # from setting a request up
            raise ExportError(
                f"{cannot}: {first_line(error)}. "
                "Check the name, HF_TOKEN, HF_ENDPOINT and the proxy variables."
            ) from error


def damaged(file: RemoteFile, cached: Path | None) -> ExportError:
    if cached:
        return ExportError(
            f"{cached.resolve()} in the Hugging Face cache does not match its checksum. "
            "Remove it, and pull again."
        )
    return ExportError(
        f"{file.name} arrived damaged: it does not match its checksum. "
        "Pull again to fetch that file anew."
    )


class _Relay(logging.Handler):
    """Passes on the client's warnings, such as its waits, to wherever gemkiln's own are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("gemkiln").handle(record)


huggingface_hub.logging.get_logger().handlers = [_Relay(logging.WARNING)]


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
