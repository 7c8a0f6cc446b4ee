"""Stored files as the model gets them. Every turn needs them all, so they are kept decoded."""

import threading

from cachetools import LRUCache

from gemkiln import Attachment, RequestError
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.history.records import StoredFile
from gemkiln_ui.history.uploads import Uploads, digest_of

# The pixels of 37,000 soft tokens.
CACHE_BYTES = 256 << 20
# SQLite holds no value over a gigabyte.
MOST_FILE_BYTES = 900_000_000


class Files:
    def __init__(self, holder: ModelHolder, uploads: Uploads) -> None:
        self._holder, self._uploads = holder, uploads
        self._cache: LRUCache[object, Attachment] = LRUCache(CACHE_BYTES, getsizeof=_size)
        self._cache_lock = threading.Lock()
        # The tray, its thumbnails and the meter ask for a new file at once. It is decoded once.
        self._decoding = threading.Lock()

    def upload(self, name: str, content: bytes, image_tokens: int) -> StoredFile:
        """Only what the model can take is stored."""
        if len(content) > MOST_FILE_BYTES:
            raise RequestError(f"'{name}' has more than {MOST_FILE_BYTES:,} bytes. Scale it down.")
        file = StoredFile(digest=digest_of(content), name=name, image_tokens=image_tokens)
        try:
            self.attached(file, content)
        except RequestError as error:
            if error.param != "encoding":  # for which the tray offers others
                raise
        self._uploads.add(content)
        return file

    def measured(self, file: StoredFile) -> StoredFile:
        self._uploads.require(file.digest, file.name)
        attachment = self.attached(file)
        return file.model_copy(update={"views": len(attachment.views), "tokens": attachment.tokens})

    def attached(self, file: StoredFile, content: bytes | None = None) -> Attachment:
        appliance = self._holder.appliance
        how = file.model_dump(include={"image_tokens", "strip_tokens", "encoding"})
        key = appliance.folder, file.digest, file.name, *how.values()
        if found := self._cached(key):
            return found
        with self._decoding:
            if found := self._cached(key):
                return found
            content = self._uploads.content(file.digest, file.name) if content is None else content
            attachment = appliance.attach(content, file.name, **how)
            with self._cache_lock:
                self._cache[key] = attachment
        return attachment

    def _cached(self, key: object) -> Attachment | None:
        with self._cache_lock:
            return self._cache.get(key)


def _size(attachment: Attachment) -> int:
    """One that is larger than the cache has it to itself."""
    pixels = sum(3 * view.size[0] * view.size[1] for view in attachment.views)
    return min(pixels + len(attachment.text or ""), CACHE_BYTES)
