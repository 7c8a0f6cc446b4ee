"""The Python API."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import track

from gemkiln.api.batches import replies_in_order
from gemkiln.api.preparation.preparation import Preparation
from gemkiln.api.preparation.stage import Stage
from gemkiln.api.preparation.tasks import TaskBuilder
from gemkiln.api.stream import Stream, awaited_result, result_of
from gemkiln.backends.choice import device_reason, target_for
from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.folder import Bundle
from gemkiln.chat.grammars.guide import Guides
from gemkiln.chat.prompt.builder import PromptBuilder
from gemkiln.chat.prompt.gaps import Parts
from gemkiln.chat.prompt.questions import Questions
from gemkiln.chat.prompt.raw import RawPrompt
from gemkiln.chat.request.messages import Images, Messages
from gemkiln.decoding.task import Task
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Filling, Load, Reading, Reply
from gemkiln.media.attachments import Attachment
from gemkiln.media.image_files import ImageSource
from gemkiln.media.work import Work
from gemkiln.options import Mode
from gemkiln.runner.runner import Runner
from gemkiln.scheduler.memory.fitting import fitted_plan
from gemkiln.scheduler.memory.plan import DEFAULT_CHUNK_TOKENS, MemoryPlan
from gemkiln.scheduler.scheduler import Scheduler
from gemkiln.store.names import STARTER
from gemkiln.store.opening import open_bundle

DEFAULT_QUEUE = 64
SPELLED_TOKEN_BYTES = 100


class Appliance:
    """A loaded model, which any thread may call. docs/python.md explains the arguments."""

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        *,
        context: int | None = None,
        slots: int | None = None,
        max_queue: int = DEFAULT_QUEUE,
        cache_bits: int | None = None,
        memory_gb: float | None = None,
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        threads: int | None = None,
    ) -> None:
        optional = {"context": context, "slots": slots, "threads": threads}
        _check_counts(
            1, chunk_tokens=chunk_tokens, **{k: v for k, v in optional.items() if v is not None}
        )
        _check_counts(0, max_queue=max_queue)
        _check_memory(cache_bits, memory_gb)
        bundle = open_bundle(model, starter_target=target_for(device))
        self.device_reason = device_reason(bundle, device, made_for_device=model == STARTER)
        self._bundle, self.device = bundle, bundle.manifest.target
        if context and context > bundle.model.text.max_context:
            raise GemkilnError(
                f"A context of {context:,} tokens is more than this model reads. "
                f"Choose {bundle.model.text.max_context:,} or fewer."
            )
        self._plan = fitted_plan(
            bundle,
            context=context,
            slots=slots,
            chunk_tokens=chunk_tokens,
            cache_bits=cache_bits,
            memory_gb=memory_gb,
        )
        self._prompts = PromptBuilder(bundle)
        self._bundle = bundle = replace(
            bundle, model=self._prompts.chat_format.ending(bundle.model)
        )
        self._guides = Guides(self._prompts.vocabulary, bundle.model)
        runner = self._open_runner(bundle, self._plan, threads or usable_cores())
        self._scheduler = Scheduler(runner, self._plan, max_queue)
        self._stage = Stage(self._plan.preparation, self.slots + max_queue)
        self._tasks = TaskBuilder(bundle.model, self._prompts, self._guides, self.context)
        self._close = weakref.finalize(self, self._scheduler.close)

    @property
    def name(self) -> str:
        return self._bundle.folder.name

    @property
    def folder(self) -> Path:
        """The bundle's folder."""
        return self._bundle.folder

    @property
    def context(self) -> int:
        return self._plan.context

    @property
    def slots(self) -> int:
        return self._plan.slots

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The default comes first."""
        return self._tasks.modes

    @property
    def has_drafter(self) -> bool:
        return self._bundle.manifest.drafter is not None

    @property
    def has_vision(self) -> bool:
        return self._bundle.model.vision is not None

    @property
    def can_think(self) -> bool:
        return self._prompts.chat_format.can_think

    @property
    def can_call_tools(self) -> bool:
        return self._prompts.chat_format.can_call

    @property
    def closed(self) -> bool:
        """True after `close`, and after a fault from which the model cannot go on."""
        return self._scheduler.closed

    @property
    def load(self) -> Load:
        return replace(self._scheduler.load, preparing=self._stage.preparing)

    @property
    def planned_memory(self) -> int:
        """Bytes, with the cache full and `preparation_memory` in use."""
        return self._plan.total

    @property
    def preparation_memory(self) -> int:
        """The part of `planned_memory` that only requests' bodies, files and pictures can fill."""
        return self._plan.total - self._plan.model_total

    def chat(self, prompt: Messages | RawPrompt, images: Images = None, **options: Any) -> Reply:
        return result_of(self.stream(prompt, images, **options), Reply)

    def stream(self, prompt: Messages | RawPrompt, images: Images = None, **options: Any) -> Stream:
        """Progress, Steps and Deltas, and last the Reply. Closing the stream ends its work.

        A bad request raises here, before the first event is asked for.
        """
        return self._start(self._tasks.chat, prompt, images, options)

    def chat_many(
        self, prompts: Iterable[Messages | RawPrompt], *, progress: bool = True, **options: Any
    ) -> list[Reply | GemkilnError]:
        """A reply for each prompt, in order. One that fails has its error in its place."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError("chat_many takes a list of prompts. For one, use chat.")
        prompts = list(prompts)
        # A mistake that all would share is raised.
        self._tasks.options(options, raw=any(isinstance(prompt, RawPrompt) for prompt in prompts))
        starts = [partial(self.stream, prompt, **options) for prompt in prompts]
        with closing(replies_in_order(starts, self.slots)) as replies:
            if not progress:
                return list(replies)
            return list(track(replies, "Answering", len(starts), console=Console(stderr=True)))

    def read(
        self, text: str, questions: Questions, images: Images = None, **options: Any
    ) -> Reading:
        """Each label's probability, for all questions about a text or pictures, from one step."""
        return result_of(self._start(self._tasks.read, text, questions, images, options), Reading)

    def fill(
        self,
        text: str | Parts,
        prompt: Messages | None = None,
        images: Images = None,
        **options: Any,
    ) -> Filling:
        """Completes a text whose gaps are marked as [___], as the model's answer to `prompt`."""
        return result_of(self._start(self._tasks.fill, text, prompt, images, options), Filling)

    async def achat(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> Reply:
        """`chat` for asyncio. Cancelling it ends the work, as with `aread` and `afill`."""
        return await awaited_result(await self.astream(prompt, images, **options), Reply)

    async def astream(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> Stream:
        """`stream`, with the prompt built off the event loop."""
        return await self._astart(self._tasks.chat, prompt, images, options)

    async def aread(
        self, text: str, questions: Questions, images: Images = None, **options: Any
    ) -> Reading:
        stream = await self._astart(self._tasks.read, text, questions, images, options)
        return await awaited_result(stream, Reading)

    async def afill(
        self,
        text: str | Parts,
        prompt: Messages | None = None,
        images: Images = None,
        **options: Any,
    ) -> Filling:
        stream = await self._astart(self._tasks.fill, text, prompt, images, options)
        return await awaited_result(stream, Filling)

    def attach(
        self, file: ImageSource, name: str = "", *, encoding: str | None = None, **options: Any
    ) -> Attachment:
        """Reads a picture, a document or a text file, and shows what the model will get of it."""
        return self._stage.run(partial(self._tasks.attach, file, name, encoding, options), file)

    def count_tokens(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> int:
        """The length of the prompt that `chat` would make, even beyond the context."""
        return len(self.tokenize(prompt, images, **options))

    def tokenize(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> list[int]:
        """The token ids of the prompt that `chat` would make, even beyond the context."""
        given = prompt, images, options
        return self._stage.run(partial(self._tasks.tokenize, *given), given)

    async def atokenize(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> list[int]:
        given = prompt, images, options
        return await self._stage.arun(partial(self._tasks.tokenize, *given), given)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of some tokens, such as a Step's draft, up to the first end token."""
        return self._prompts.vocabulary.decode(self._ids(token_ids), self._bundle.model.tokens.end)

    def spell(self, token_ids: Iterable[int]) -> list[str]:
        """A text for each token, with markers by their names."""
        return self._prompts.vocabulary.spell(self._ids(token_ids))

    async def aspell(self, token_ids: Iterable[int]) -> list[str]:
        """`spell` for asyncio, within the limits on preparing."""
        ids = list(token_ids)

        def spell(work: Work) -> list[str]:
            work.reserve(SPELLED_TOKEN_BYTES * len(ids), "these tokens")
            return self.spell(ids)

        return await self._stage.arun(spell, ids)

    def close(self) -> None:
        """Ends running requests within a step, and frees the model."""
        self._stage.close()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, build: Callable[..., Task], *given: object) -> Stream:
        return self._stage.run(self._submission(partial(build, *given)), given)

    async def _astart(self, build: Callable[..., Task], *given: object) -> Stream:
        return await self._stage.arun(self._submission(partial(build, *given)), given)

    def _submission(self, build: Callable[[Work], Task]) -> Callable[[Preparation], Stream]:
        def submit(preparation: Preparation) -> Stream:
            task = build(preparation)
            preparation.check()
            job = preparation.hand_over(partial(self._scheduler.submit, task))
            return Stream(self._scheduler, job, owner=self)

        self._scheduler.check_room()  # before anything is prepared for nothing
        return submit

    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        return Runner(bundle, plan, threads)

    def _ids(self, token_ids: Iterable[int]) -> list[int]:
        ids, size = list(token_ids), self._bundle.model.text.vocabulary
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in ids):
            raise RequestError(
                f"Only token ids can be decoded. Give whole numbers from 0 to {size - 1:,}."
            )
        return ids


def _check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not (isinstance(count, int) and count >= least):
            raise GemkilnError(
                f"{name}={count!r} cannot be used. Give a whole number from {least} up.", param=name
            )


def _check_memory(cache_bits: object, memory_gb: object) -> None:
    if cache_bits not in (None, 8):
        raise GemkilnError(f"cache_bits={cache_bits!r} cannot be used. Give 8, or leave it out.")
    if not (memory_gb is None or (isinstance(memory_gb, int | float) and 0 < memory_gb < math.inf)):
        raise GemkilnError(f"memory_gb={memory_gb!r} cannot be used. Give a number above 0.")
