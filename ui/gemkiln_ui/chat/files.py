"""Stored files as the model gets them. Every turn needs them all, so they are kept decoded."""

import threading

from cachetools import LRUCache

from gemkiln import Attachment, RequestError
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.history.records import StoredFile
from gemkiln_ui.history.store import ConversationStore, digest_of

# The pixels of 37,000 soft tokens.
CACHE_BYTES = 256 << 20
# SQLite holds no value over a gigabyte.
MOST_FILE_BYTES = 900_000_000


class Files:
    def __init__(self, holder: ModelHolder, store: ConversationStore) -> None:
        self._holder, self._store = holder, store
        self._cache: LRUCache[object, Attachment] = LRUCache(CACHE_BYTES, getsizeof=_size)
        self._cache_lock = threading.Lock()
        # One at a time, since a large photo takes a gigabyte while it is decoded.
        self._decoding = threading.Lock()

    def upload(self, name: str, content: bytes, image_tokens: int) -> StoredFile:
        """Only what the model can take is stored."""
        if len(content) > MOST_FILE_BYTES:
            raise RequestError(f"'{name}' has more than {MOST_FILE_BYTES:,} bytes. Scale it down.")
        file = StoredFile(digest=digest_of(content), name=name, image_tokens=image_tokens)
        self.attached(file, content)
        self._store.add_file(content)
        return file

    def measured(self, file: StoredFile) -> StoredFile:
        self._store.require_file(file.digest, file.name)
        attachment = self.attached(file)
        return file.model_copy(update={"views": len(attachment.views), "tokens": attachment.tokens})

    def attached(self, file: StoredFile, content: bytes | None = None) -> Attachment:
        appliance = self._holder.appliance
        budgets = {"image_tokens": file.image_tokens, "strip_tokens": file.strip_tokens}
        key = appliance.name, file.digest, file.name, *budgets.values()
        if found := self._cached(key):
            return found
        with self._decoding:
            if found := self._cached(key):
                return found
            content = self._store.file(file.digest, file.name) if content is None else content
            attachment = appliance.attach(content, file.name, **budgets)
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
