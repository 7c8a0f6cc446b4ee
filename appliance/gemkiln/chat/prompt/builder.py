"""Joins a rendered conversation and its pictures into the prompt that the backbone reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.prompt.continuation import begun_tokens, split_begun_reply
from gemkiln.chat.prompt.encoder import COUNTED_BEYOND, Encoder, beyond, text_memory
from gemkiln.chat.prompt.files import PromptFiles
from gemkiln.chat.prompt.overflow import fit_prompt, require_room
from gemkiln.chat.prompt.prompt import Prompt
from gemkiln.chat.prompt.recent_texts import RecentTexts
from gemkiln.chat.prompt.template import ChatTemplate
from gemkiln.chat.request.history import Turn
from gemkiln.chat.request.schemas import with_instruction
from gemkiln.errors import RequestError
from gemkiln.families import CHAT_FORMATS
from gemkiln.media.attachments import Attachment, GivenFile, quoted
from gemkiln.media.file_contents import Sizing, contents_of
from gemkiln.media.image_grid import ImageSpan, Picture
from gemkiln.media.text_files import MOST_TEXT_BYTES
from gemkiln.media.work import Work
from gemkiln.options import Options

# Quotes and markers, for each key, value and message.
CHARACTERS_AROUND = 12


class PromptBuilder:
    def __init__(self, bundle: Bundle) -> None:
        self._model = bundle.model
        chat_format = CHAT_FORMATS[bundle.model.chat_format]
        self.vocabulary = Vocabulary(bundle.folder / TOKENIZER_FILE, chat_format.markers.all)
        self.chat_format = chat_format(self.vocabulary)
        source = (bundle.folder / TEMPLATE_FILE).read_text(encoding="utf-8")
        self._template = ChatTemplate(source, bundle.model.tokens.template_names, self.chat_format)
        self._recent = RecentTexts()

    def build(self, turns: Sequence[Turn], options: Options, context: int, work: Work) -> Prompt:
        """Pictures are decoded last, and only those of a prompt that fits."""
        prompt, files = self._measured(turns, options, context, work, is_to_run=True)
        require_room(prompt, turns, options, context)
        return replace(prompt, images=files.drawn(prompt.images))

    def measure(
        self, turns: Sequence[Turn], options: Options, context: int, work: Work
    ) -> list[int]:
        """The prompt's ids, even if they are too many. No picture is decoded."""
        return self._measured(turns, options, context, work, is_to_run=False)[0].ids

    def attach(self, file: GivenFile, options: Options, work: Work) -> Attachment:
        contents = contents_of(file, 1, self._sizing(options), work)
        memory = contents.memory + contents.undrawn_bytes
        characters = MOST_TEXT_BYTES if contents.characters is None else contents.characters
        work.reserve(memory + text_memory(characters, 0), contents.label)
        if contents.views:
            views = tuple(contents.drawn(range(len(contents.views)), work))
            tokens = sum(view.tokens for view in views)
            return Attachment(name=file.name, text=None, views=views, tokens=tokens)
        text, tokens = contents.file.text(1, work), 0
        for piece in self.vocabulary.encode_pieces(quoted(file.name, text.content)):
            work.pause()
            tokens += len(piece)
        return Attachment(
            name=file.name,
            text=text.content,
            views=(),
            tokens=tokens,
            encoding=text.encoding,
            encoding_guessed=text.guessed,
        )

    def _sizing(self, options: Options) -> Sizing | None:
        vision = self._model.vision
        return Sizing(vision, options.image_tokens, options.strip_tokens) if vision else None

    def _measured(
        self, turns: Sequence[Turn], options: Options, context: int, work: Work, *, is_to_run: bool
    ) -> tuple[Prompt, PromptFiles]:
        """Its pictures have their sizes, and no pixels yet."""
        self.chat_format.require_abilities(thinking=options.thinking, tools=bool(options.tools))
        files = PromptFiles(turns, self._sizing(options), work)
        begun = None
        if options.continue_final_message:
            turns, begun = split_begun_reply(turns)
        if options.json_schema is not None:
            turns = with_instruction(turns, options.json_schema)
        tools = [*map(self.chat_format.declaration, options.tools)]
        must_fit = is_to_run and not options.truncate
        if must_fit and files.tokens > context + COUNTED_BEYOND:
            raise beyond(files.tokens, context)
        characters = _characters([[(t.content, t.details) for t in [*turns, begun] if t], tools])
        limit, room = context if must_fit else None, context if is_to_run else 0
        files.reserve(characters, limit, 0 if must_fit and files.tokens >= context else room)
        turns = files.with_files_read(turns)
        encoder = Encoder(self.vocabulary, work, limit, self._recent)

        def of(kept: Sequence[Turn]) -> Prompt:
            rendered = self._template.encode(
                kept, thinking=options.thinking, tools=tools, encoder=encoder
            )
            if begun:
                rendered += begun_tokens(begun, rendered, self.chat_format, encoder)
            return self._with_pictures(rendered, files.pictures_in(kept))

        return fit_prompt(turns, of, options, context), files

    def _with_pictures(self, rendered: list[int], pictures: Sequence[Picture]) -> Prompt:
        tokens = self._model.tokens
        if tokens.image is None or tokens.image_start is None or tokens.image_end is None:
            return Prompt(rendered, system_end=self.chat_format.system_end(rendered))
        if rendered.count(tokens.image) != len(pictures):
            raise RequestError(
                f"The model's chat template made room for {rendered.count(tokens.image)} pictures "
                f"where {len(pictures)} were sent. Export it again with a template for pictures."
            )
        spans: list[ImageSpan] = []
        ids, start = [] if pictures else rendered, 0
        for picture in pictures:
            ids += rendered[start : (at := rendered.index(tokens.image, start))]
            spans.append(ImageSpan(len(ids) + 1, picture))
            ids += [tokens.image_start, *[tokens.image] * picture.grid.tokens, tokens.image_end]
            start = at + 1
        if pictures:
            ids += rendered[start:]
        return Prompt(ids, tuple(spans), self.chat_format.system_end(ids))


def _characters(value: object) -> int:
    """About how many the template will write for it."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return sum(CHARACTERS_AROUND + _characters(item) for item in value)
    return len(value) if isinstance(value, str) else 0
