"""The Python API."""

import asyncio
import math
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import track

from gemkiln.api.batches import replies_in_order
from gemkiln.api.stream import Stream, awaited_result, result_of
from gemkiln.backends.choice import device_reason, target_for
from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.folder import Bundle
from gemkiln.chat.grammars.choice import reply_guide, value_guide
from gemkiln.chat.grammars.guide import Guides
from gemkiln.chat.prompt.builder import PromptBuilder
from gemkiln.chat.prompt.gaps import Parts, read_gaps
from gemkiln.chat.prompt.prompt import Prompt
from gemkiln.chat.prompt.questions import Questions, answer_sheet, read_questions, request_for
from gemkiln.chat.prompt.raw import RawPrompt, raw_ids
from gemkiln.chat.request.messages import Images, Messages, given_file, read_turns
from gemkiln.chat.request.options import read_options, read_raw_options, require_known_tokens
from gemkiln.decoding.completion import Completion
from gemkiln.decoding.filling import Fill
from gemkiln.decoding.generation import Generation
from gemkiln.decoding.reading import Read
from gemkiln.decoding.task import Request, Task
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Filling, Load, Reading, Reply
from gemkiln.media.attachments import Attachment
from gemkiln.media.image_files import ImageSource
from gemkiln.options import FILE_OPTIONS, FILL_OPTIONS, READ_OPTIONS, Mode, Options
from gemkiln.runner.runner import Runner
from gemkiln.scheduler.memory.fitting import fitted_plan
from gemkiln.scheduler.memory.plan import DEFAULT_CHUNK_TOKENS, MemoryPlan
from gemkiln.scheduler.scheduler import Scheduler
from gemkiln.store.names import STARTER
from gemkiln.store.opening import open_bundle

DEFAULT_QUEUE = 64
# Prompts that are built at once for asyncio callers. Each may hold a large picture, decoded.
PROMPT_BUILDERS = 4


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
        self._builders = ThreadPoolExecutor(PROMPT_BUILDERS, "gemkiln prompt")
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
        return (
            ("diffusion", "autoregressive") if self._bundle.model.denoising else ("autoregressive",)
        )

    @property
    def has_drafter(self) -> bool:
        return self._bundle.manifest.drafter is not None

    @property
    def has_vision(self) -> bool:
        return self._bundle.model.vision is not None

    @property
    def closed(self) -> bool:
        """True after `close`, and after a fault from which the model cannot go on."""
        return self._scheduler.closed

    @property
    def load(self) -> Load:
        return self._scheduler.load

    @property
    def planned_memory(self) -> int:
        """Bytes, with the cache full."""
        return self._plan.total

    def chat(self, prompt: Messages | RawPrompt, images: Images = None, **options: Any) -> Reply:
        return result_of(self.stream(prompt, images, **options), Reply)

    def stream(self, prompt: Messages | RawPrompt, images: Images = None, **options: Any) -> Stream:
        """Progress, Steps and Deltas, and last the Reply. Closing the stream ends its work.

        A bad request raises here, before the first event is asked for.
        """
        if isinstance(prompt, RawPrompt):
            return self._start_completion(prompt, images, options)
        request = self._request(prompt, images, self._options(options))
        chat_format = self._prompts.chat_format
        guide = reply_guide(self._guides, request.options, chat_format, request.prompt.ids)
        return self._submit(
            Generation(request, chat_format, self.context, guide, has_drafter=self.has_drafter)
        )

    def chat_many(
        self, prompts: Iterable[Messages], *, progress: bool = True, **options: Any
    ) -> list[Reply | GemkilnError]:
        """A reply for each prompt, in order. One that fails has its error in its place."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError("chat_many takes a list of prompts. For one, use chat.")
        self._options(options)  # a mistake that all would share is raised
        starts = [partial(self.stream, prompt, **options) for prompt in prompts]
        with closing(replies_in_order(starts, self.slots)) as replies:
            if not progress:
                return list(replies)
            return list(track(replies, "Answering", len(starts), console=Console(stderr=True)))

    def read(
        self, text: str, questions: Questions, images: Images = None, **options: Any
    ) -> Reading:
        """Each label's probability, for all questions about a text or pictures, from one step."""
        return result_of(self._start_read(text, questions, images, options), Reading)

    def fill(
        self,
        text: str | Parts,
        prompt: Messages | None = None,
        images: Images = None,
        **options: Any,
    ) -> Filling:
        """Completes a text whose gaps are marked as [___], as the model's answer to `prompt`."""
        return result_of(self._start_fill(text, prompt, images, options), Filling)

    async def achat(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> Reply:
        """`chat` for asyncio. Cancelling it ends the work, as with `aread` and `afill`."""
        return await awaited_result(await self.astream(prompt, images, **options), Reply)

    async def astream(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> Stream:
        """`stream`, with the prompt built off the event loop."""
        return await self._off_the_loop(partial(self.stream, prompt, images, **options))

    async def aread(
        self, text: str, questions: Questions, images: Images = None, **options: Any
    ) -> Reading:
        start = partial(self._start_read, text, questions, images, options)
        return await awaited_result(await self._off_the_loop(start), Reading)

    async def afill(
        self,
        text: str | Parts,
        prompt: Messages | None = None,
        images: Images = None,
        **options: Any,
    ) -> Filling:
        start = partial(self._start_fill, text, prompt, images, options)
        return await awaited_result(await self._off_the_loop(start), Filling)

    def attach(
        self, file: ImageSource, name: str = "", *, encoding: str | None = None, **options: Any
    ) -> Attachment:
        """Reads a picture, a document or a text file, and shows what the model will get of it."""
        given = given_file(file, "The call")
        given = replace(given, may_be_text=True, given_name=str(name), encoding=encoding)
        return self._prompts.attach(given, read_options(options, FILE_OPTIONS))

    def count_tokens(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> int:
        """The length of the prompt that `chat` would make, even beyond the context."""
        return len(self.tokenize(prompt, images, **options))

    def tokenize(
        self, prompt: Messages | RawPrompt, images: Images = None, **options: Any
    ) -> list[int]:
        """The token ids of the prompt that `chat` would make, even beyond the context."""
        if isinstance(prompt, RawPrompt):
            if images:
                raise RequestError("A raw prompt holds no pictures. Use messages.", param="images")
            return raw_ids(prompt, self._prompts.vocabulary, self._bundle.model)
        turns, chosen = read_turns(prompt, images), self._options(options)
        return self._prompts.draft(turns, chosen, self.context).ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of some tokens, such as a Step's draft, up to the first end token."""
        return self._prompts.vocabulary.decode(self._ids(token_ids), self._bundle.model.tokens.end)

    def spell(self, token_ids: Iterable[int]) -> list[str]:
        """A text for each token, with markers by their names."""
        return self._prompts.vocabulary.spell(self._ids(token_ids))

    def close(self) -> None:
        """Ends running requests within a step, and frees the model."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _off_the_loop(self, start: Callable[[], Stream]) -> Stream:
        def abandon(started: Future[Stream]) -> None:
            if not (started.cancelled() or started.exception()):
                started.result().close()

        starting = self._builders.submit(start)
        try:
            return await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(abandon)
            raise

    def _start_completion(
        self, prompt: RawPrompt, images: Images, given: Mapping[str, Any]
    ) -> Stream:
        received, options = time.perf_counter(), self._settled(read_raw_options(given))
        built, schema = Prompt(self.tokenize(prompt, images)), options.json_schema
        return self._submit(
            Completion(
                Request(self._bundle.model, built, options, received),
                self._prompts.chat_format,
                self.context,
                None if schema is None else value_guide(self._guides, schema),
                has_drafter=self.has_drafter,
                scored=prompt.scored,
            )
        )

    def _start_read(
        self, text: str, questions: Questions, images: Images, options: Mapping[str, Any]
    ) -> Stream:
        self._require_canvas("read")
        if not isinstance(text, str):
            raise RequestError("The text to read must be a string, which may be empty.")
        given = {name: value for name, value in options.items() if value is not None}
        chosen, asked = read_options({"seed": 0} | given, READ_OPTIONS), read_questions(questions)
        sheet = answer_sheet(asked, self._prompts.chat_format)
        request = self._request(request_for(text, asked), images, chosen)
        return self._submit(Read(request, asked, sheet))

    def _start_fill(
        self, text: str | Parts, prompt: Messages | None, images: Images, options: Mapping[str, Any]
    ) -> Stream:
        self._require_canvas("fill")
        chosen = read_options(options, FILL_OPTIONS)
        canvas = read_gaps(text, self._prompts.chat_format)
        request = self._request(canvas.request() if prompt is None else prompt, images, chosen)
        return self._submit(Fill(request, canvas, self._prompts.vocabulary))

    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        return Runner(bundle, plan, threads)

    def _options(self, given: Mapping[str, Any]) -> Options:
        return self._settled(read_options(given))

    def _settled(self, options: Options) -> Options:
        require_known_tokens(options, self._bundle.model.text.vocabulary)
        return options.for_model(self.modes, has_drafter=self.has_drafter)

    def _ids(self, token_ids: Iterable[int]) -> list[int]:
        ids, size = list(token_ids), self._bundle.model.text.vocabulary
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in ids):
            raise RequestError(
                f"Only token ids can be decoded. Give whole numbers from 0 to {size - 1:,}."
            )
        return ids

    def _require_canvas(self, call: str) -> None:
        if "diffusion" not in self.modes:
            raise RequestError(
                f"{call} works on a canvas, and this model has none. Use chat, or a DiffusionGemma."
            )

    def _request(self, prompt: Messages, images: Images, options: Options) -> Request:
        received, turns = time.perf_counter(), read_turns(prompt, images)
        self._scheduler.check_room()  # before pictures are decoded for nothing
        built = self._prompts.build(turns, options, self.context)
        return Request(self._bundle.model, built, options, received)

    def _submit(self, task: Task) -> Stream:
        return Stream(self._scheduler, self._scheduler.submit(task), owner=self)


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
