"""Text as token ids and back, in the form that vLLM gave these routes and lm-eval reads."""

from typing import Annotated

from pydantic import Field

from gemkiln.api.appliance import Appliance
from gemkiln.bundle.manifest import MODEL_FILE, TEMPLATE_FILE
from gemkiln.bundle.model import Model
from gemkiln.chat.prompt.raw import RawPrompt
from gemkiln.server import limits
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.chat_completions.request import Messages, plain_messages
from gemkiln.server.protocols.parts import ReplyBody
from gemkiln.server.protocols.protocol import Body, Json, QueryOrder, Route

TokenIds = Annotated[list[int], Field(fail_fast=True)]


class TokenizeBody(ReplyBody):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="A start token before `prompt`.")
    return_token_strs: bool | None = None


class TokenizeOrder(QueryOrder[TokenizeBody]):
    own_fields = ("prompt", "messages", "add_special_tokens", "return_token_strs")

    def __init__(self, body: TokenizeBody) -> None:
        super().__init__(body)
        if (body.prompt is None) == (body.messages is None):
            raise Refusal(400, "Give either prompt or messages.", "invalid_value", "prompt")
        self.prompts = [plain_messages(body.messages) if body.messages else body.prompt]

    async def answer(self, appliance: Appliance, options: Json) -> tuple[Json, None]:
        body, [prompt] = self.body, self.prompts
        if isinstance(prompt, str):
            prompt = RawPrompt(prompt, add_start=body.add_special_tokens is not False)
        ids = await appliance.atokenize(prompt, **options)
        if len(ids) > limits.MOST_VALUES:  # writing them out would hold the event loop
            raise limits.too_large("The prompt", limits.MOST_VALUES, "tokens")
        texts = await appliance.aspell(ids) if body.return_token_strs else None
        counts = {"count": len(ids), "max_model_len": appliance.context}
        return {"tokens": ids, "token_strs": texts, **counts}, None


class DetokenizeBody(Body):
    tokens: TokenIds


class DetokenizeOrder(QueryOrder[DetokenizeBody]):
    allowed, own_fields = (), ("tokens",)

    async def answer(self, appliance: Appliance, options: Json) -> tuple[Json, None]:
        return {"prompt": "".join(await appliance.aspell(self.body.tokens))}, None


def tokenizer_info(appliance: Appliance) -> Json:
    """The names of the special tokens, such as `eos_token`, and the chat template."""
    model = Model.model_validate_json((appliance.folder / MODEL_FILE).read_bytes())
    template = (appliance.folder / TEMPLATE_FILE).read_text("utf-8")
    return {**model.tokens.template_names, "chat_template": template}


ROUTES = (
    Route("/tokenize", "A text or a chat as token ids", TokenizeBody, TokenizeOrder),
    Route("/detokenize", "Token ids as text", DetokenizeBody, DetokenizeOrder),
)
