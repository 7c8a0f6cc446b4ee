"""Turns the arguments of a call into a task for the scheduler."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemkiln.bundle.model import Model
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
from gemkiln.errors import RequestError
from gemkiln.media.attachments import Attachment
from gemkiln.media.image_files import ImageSource
from gemkiln.media.work import Work
from gemkiln.options import FILE_OPTIONS, FILL_OPTIONS, READ_OPTIONS, Mode, Options

Given = Mapping[str, Any]


class TaskBuilder:
    def __init__(self, model: Model, prompts: PromptBuilder, guides: Guides, context: int) -> None:
        self._model, self._prompts, self._guides = model, prompts, guides
        self._context = context
        self.modes: tuple[Mode, ...] = (
            ("diffusion", "autoregressive") if model.denoising else ("autoregressive",)
        )

    def options(self, given: Given, *, raw: bool = False) -> Options:
        options = read_raw_options(given) if raw else read_options(given)
        require_known_tokens(options, self._model.text.vocabulary)
        return options.for_model(self.modes)

    def chat(self, prompt: Messages | RawPrompt, images: Images, given: Given, work: Work) -> Task:
        if isinstance(prompt, RawPrompt):
            return self._completion(prompt, images, given, work)
        request = self._request(prompt, images, self.options(given), work)
        chat_format = self._prompts.chat_format
        guide = reply_guide(self._guides, request.options, chat_format, request.prompt.ids)
        return Generation(request, chat_format, self._context, guide)

    def read(
        self, text: str, questions: Questions, images: Images, given: Given, work: Work
    ) -> Task:
        self._require_canvas("read")
        if not isinstance(text, str):
            raise RequestError("The text to read must be a string, which may be empty.")
        given = {name: value for name, value in given.items() if value is not None}
        options, asked = read_options({"seed": 0} | given, READ_OPTIONS), read_questions(questions)
        sheet = answer_sheet(asked, self._prompts.chat_format)
        return Read(self._request(request_for(text, asked), images, options, work), asked, sheet)

    def fill(
        self, text: str | Parts, prompt: Messages | None, images: Images, given: Given, work: Work
    ) -> Task:
        self._require_canvas("fill")
        options = read_options(given, FILL_OPTIONS)
        canvas = read_gaps(text, self._prompts.chat_format)
        asked = canvas.request() if prompt is None else prompt
        return Fill(self._request(asked, images, options, work), canvas, self._prompts.vocabulary)

    def tokenize(
        self, prompt: Messages | RawPrompt, images: Images, given: Given, work: Work
    ) -> list[int]:
        if isinstance(prompt, RawPrompt):
            return self._raw_ids(prompt, images, work, None)
        turns, options = read_turns(prompt, images), self.options(given)
        return self._prompts.measure(turns, options, self._context, work)

    def attach(
        self, file: ImageSource, name: str, encoding: str | None, given: Given, work: Work
    ) -> Attachment:
        named = replace(
            given_file(file, "The call"), may_be_text=True, given_name=str(name), encoding=encoding
        )
        return self._prompts.attach(named, read_options(given, FILE_OPTIONS), work)

    def _completion(self, prompt: RawPrompt, images: Images, given: Given, work: Work) -> Task:
        options = self.options(given, raw=True)
        built = Prompt(self._raw_ids(prompt, images, work, self._context))
        schema = options.json_schema
        return Completion(
            Request(self._model, built, options, work.received),
            self._prompts.chat_format,
            self._context,
            None if schema is None else value_guide(self._guides, schema),
            scored=prompt.scored,
        )

    def _raw_ids(
        self, prompt: RawPrompt, images: Images, work: Work, context: int | None
    ) -> list[int]:
        if images:
            raise RequestError("A raw prompt holds no pictures. Use messages.", param="images")
        return raw_ids(prompt, self._prompts.vocabulary, self._model, work, context)

    def _request(self, prompt: Messages, images: Images, options: Options, work: Work) -> Request:
        built = self._prompts.build(read_turns(prompt, images), options, self._context, work)
        return Request(self._model, built, options, work.received)

    def _require_canvas(self, call: str) -> None:
        if "diffusion" not in self.modes:
            raise RequestError(
                f"{call} works on a canvas, and this model has none. Use chat, or a DiffusionGemma."
            )
