"""The Python API."""

import codecs
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from gemkiln.bundle.folder import Bundle, open_bundle
from gemkiln.bundle.model import LayerKind
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Reply
from gemkiln.options import IMAGE_BUDGETS, read_options
from gemkiln.prompt.builder import PromptBuilder
from gemkiln.prompt.image_files import ImageSource
from gemkiln.prompt.messages import Messages, read_turns
from gemkiln.reply.channels import ChannelSplitter
from gemkiln.reply.writer import ReplyWriter
from gemkiln.runtime.generation import Generation
from gemkiln.runtime.pages import PagePool, pages_needed
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.scheduler import Scheduler, Stream
from gemkiln.runtime.sessions import default_threads

DEFAULT_CONTEXT = 32_768


class Appliance:
    """A loaded model. Any thread may call it; requests run one after another.

    `model` is a bundle folder or a name in the model store. `context` bounds prompt plus reply,
    `chunk_tokens` is how much of a prompt is encoded at once, and `threads` defaults to one a core.
    """

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        *,
        context: int | None = None,
        chunk_tokens: int = 512,
        threads: int | None = None,
    ) -> None:
        _check_device(device)
        _check_counts(context=context, chunk_tokens=chunk_tokens, threads=threads)
        self._bundle = bundle = open_bundle(model)
        text = bundle.model.text
        self._context = context or min(DEFAULT_CONTEXT, text.max_context)
        if self._context > text.max_context:
            raise GemkilnError(
                f"A context of {self._context:,} tokens is more than this model reads. "
                f"Choose {text.max_context:,} or fewer."
            )
        self._prompts = PromptBuilder(bundle)
        pages = pages_needed(text, self._context, max(chunk_tokens, *IMAGE_BUDGETS))
        runner = self._open_runner(bundle, pages, threads or default_threads())
        self._scheduler = Scheduler(runner, PagePool(pages), text.window, chunk_tokens)
        self._close = weakref.finalize(self, self._scheduler.close)

    @property
    def name(self) -> str:
        return self._bundle.folder.name

    @property
    def context(self) -> int:
        return self._context

    def chat(
        self, prompt: Messages, images: Sequence[ImageSource] | None = None, **options: Any
    ) -> Reply:
        """The whole reply. docs/python.md lists the options."""
        with closing(self.stream(prompt, images, **options)) as events:
            return next(event for event in events if isinstance(event, Reply))

    def stream(
        self, prompt: Messages, images: Sequence[ImageSource] | None = None, **options: Any
    ) -> Stream:
        """Progress, Steps and Deltas, and last the Reply. Closing the stream ends its work.

        A bad request raises here, before the first event is asked for.
        """
        chosen = read_options(options)
        built = self._prompts.build(
            read_turns(prompt, images), thinking=chosen.thinking, image_tokens=chosen.image_tokens
        )
        room = self._context - len(built.ids)
        if room < 1:
            raise RequestError(
                f"The prompt has {len(built.ids):,} tokens, which leaves no room for a reply in "
                f"a context of {self._context:,}. Shorten it, or start with a larger context."
            )
        writer = ReplyWriter(
            ChannelSplitter(self._prompts.vocabulary, thinking=chosen.thinking),
            self._bundle.model.tokens.end,
            chosen.stop,
            limit=min(room, chosen.max_tokens or room),
        )
        job = self._scheduler.submit(Generation(self._bundle.model, built, chosen, writer))
        return Stream(self._scheduler, job, owner=self)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of some tokens, such as a Step's draft, up to the first end token."""
        pieces = []
        for token in token_ids:
            if token in self._bundle.model.tokens.end:
                break
            pieces.append(self._prompts.vocabulary.token_bytes(token))
        return codecs.decode(b"".join(pieces), errors="ignore")

    def close(self) -> None:
        """Ends running requests within a step, and frees the model."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_runner(self, bundle: Bundle, pages: Mapping[LayerKind, int], threads: int) -> Runner:
        return Runner(bundle, pages, threads)


def _check_device(device: str) -> None:
    if device == "cuda":
        raise GemkilnError("This version of gemkiln runs on the CPU only. Use the device cpu.")
    if device not in ("auto", "cpu"):
        raise GemkilnError(f"There is no device {device!r}. Use auto, cpu or cuda.")


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count > 0):
            raise GemkilnError(f"{name}={count!r} cannot be used. Give a whole number above 0.")
