"""What an entry of a batch asks for, and the row that answers it."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from typing import Any, cast

from gemkiln.api.appliance import Appliance
from gemkiln.api.batches import Events
from gemkiln.chat.request.options import read_options
from gemkiln.cli.batch.entries import Entry, is_openai_line
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Reply
from gemkiln.server.client import RemoteAppliance

Json = dict[str, Any]
Model = Appliance | RemoteAppliance
ID_FIELDS = ("id", "custom_id")
REPLY_FIELDS = ("text", "thinking", "tool_calls", "finish_reason", "logprobs")
CHAT_ROUTE = "/v1/chat/completions"


def order_for(entry: Entry, model: Model, defaults: Json) -> "Order":
    return (OpenAiOrder if is_openai_line(entry.value) else PlainOrder)(entry, model, defaults)


class Order(ABC):
    """A fault in the entry is raised by `start`, so that it takes its turn among the replies."""

    def __init__(self, entry: Entry, model: Model, defaults: Json) -> None:
        self.entry, self.choices = entry, 1
        self._model, self._options = model, dict(defaults)
        self._prompt = self._images = self._fault = None
        given = entry.value if isinstance(entry.value, dict) else {}
        self._ids = {name: given[name] for name in ID_FIELDS if name in given}
        try:
            self._read(entry.value)
        except GemkilnError as error:
            self._fault = error

    def start(self, choice: int) -> Events:
        if self._fault:
            raise self._fault
        options = dict(self._options)
        read_options(options)  # an option named "self" would be a TypeError in the call below
        if choice and options.get("seed") is not None:
            options["seed"] = int(options["seed"]) + choice
        if isinstance(self._model, RemoteAppliance):
            options["stream_canvas"] = False
        return self._model.stream(cast(Any, self._prompt), self._images, **options)

    def row(self, outcomes: list[Reply | GemkilnError]) -> Json:
        errors = [outcome for outcome in outcomes if isinstance(outcome, GemkilnError)]
        fields = self._failure(errors[0]) if errors else self._success(cast(Any, outcomes))
        return {"line": self.entry.number, **self._ids, **fields}

    @abstractmethod
    def _read(self, value: Any) -> None: ...

    @abstractmethod
    def _success(self, replies: list[Reply]) -> Json: ...

    @abstractmethod
    def _failure(self, error: GemkilnError) -> Json: ...


class PlainOrder(Order):
    """A prompt, or an object with one and the Python API's options."""

    def _read(self, value: Any) -> None:
        if isinstance(value, GemkilnError):
            raise value
        fields = dict(value) if isinstance(value, dict) else {"prompt": value}
        self._prompt = fields.pop("prompt", None) or fields.pop("messages", None)
        self._images = fields.pop("images", None)
        self._options |= {name: given for name, given in fields.items() if name not in ID_FIELDS}

    def _success(self, replies: list[Reply]) -> Json:
        fields = asdict(replies[0])
        return {name: fields[name] for name in REPLY_FIELDS} | {"stats": replies[0].stats.as_json()}

    def _failure(self, error: GemkilnError) -> Json:
        return {"error": str(error)}


class OpenAiOrder(Order):
    """A line of OpenAI's batch format, translated as the server would. Its `model` is ignored."""

    def _read(self, value: Any) -> None:
        # The server's modules take a second to import, and most batches never need them.
        from gemkiln.server.errors import Refusal
        from gemkiln.server.policy import Policy
        from gemkiln.server.protocols.chat_completions.request import ChatBody, ChatOrder

        if value["url"] != CHAT_ROUTE:
            raise RequestError(f"A batch cannot use {value['url']!r:.60}. Use {CHAT_ROUTE}.")
        try:
            self._order = order = ChatOrder(ChatBody.read(value["body"]))
            policy = Policy(self._options)
            self._options = policy.settle(order, cast(Appliance, self._model)) | order.options
        except Refusal as refusal:
            raise RequestError(refusal.detail, code=refusal.code, param=refusal.param) from None
        [self._prompt], self.choices, order.options = order.prompts, order.choices, self._options

    def _success(self, replies: list[Reply]) -> Json:
        body = self._order.writer(cast(Appliance, self._model)).whole(replies)
        response = {"status_code": 200, "request_id": body["id"], "body": body}
        return {"id": self._request_id, "response": response, "error": None}

    def _failure(self, error: GemkilnError) -> Json:
        failure = {"code": error.code or "invalid_request", "message": str(error)}
        return {"id": self._request_id, "response": None, "error": failure}

    @property
    def _request_id(self) -> Any:
        return self._ids.get("id", f"batch_req_{self.entry.digest}")
