"""Every failure of a request as a status and a message, and OpenAI's shape for them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from gemkiln.api.holder import NoModelError
from gemkiln.errors import BusyError, ClosedError, ContextError, GemkilnError, RequestError

RETRY_SECONDS = 2
KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class AsciiJson(JSONResponse):
    """A message may quote text that has no UTF-8 form."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class Refusal(HTTPException):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        headers = {"Retry-After": str(RETRY_SECONDS)} if status in (429, 503) else {}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        super().__init__(status, message, headers)
        self.code, self.param = code, param


class ErrorShape(BaseModel, ABC):
    """The body of an error in one protocol."""

    @classmethod
    @abstractmethod
    def spell(cls, refusal: Refusal) -> dict[str, Any]: ...


class Fault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(ErrorShape):
    error: Fault

    @classmethod
    def spell(cls, refusal: Refusal) -> dict[str, Any]:
        usual = "server_error" if refusal.status_code >= 500 else "invalid_request_error"
        fault = {"message": refusal.detail, "type": KINDS.get(refusal.status_code, usual)}
        return {"error": fault | {"param": refusal.param, "code": refusal.code}}


def as_refusal(error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            refusal = Refusal(error.status_code, f"{error.detail}. /openapi.json lists the routes.")
            refusal.headers = error.headers
            return refusal
        case ContextError():
            return Refusal(400, str(error), error.code, error.param or "messages")
        case RequestError(code="request_too_large"):
            return Refusal(413, str(error), error.code, error.param)
        case RequestError():
            return Refusal(400, str(error), error.code, error.param)
        case BusyError():
            return Refusal(429, str(error), error.code)
        case NoModelError():
            return Refusal(503, str(error), error.code)
        case ClosedError():
            return stopping()
        case GemkilnError():
            return Refusal(500, str(error), error.code)
    # Its text could quote the prompt.
    return Refusal(500, f"gemkiln failed with a {type(error).__name__}. Please report this.")


def stopping() -> Refusal:
    return Refusal(
        503, "The server is stopping, or changing its model. Try again shortly.", "shutting_down"
    )


def invalid_body(body: Any, error: ValidationError) -> Refusal:
    # Of a union's faults, the one that got furthest is about the member that was meant.
    fault = max(error.errors(), key=lambda f: (len(f["loc"]), not f["type"].endswith("_type")))
    param = _place(body, fault)
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is unknown. Leave it out.", "unknown_parameter", param)
    if not param and fault["type"] == "string_unicode":
        return Refusal(400, "The name of a field is not valid Unicode. Mend it.")
    if not param:
        return Refusal(400, "The body must be a JSON object. /openapi.json gives its fields.")
    if fault["type"] == "missing":
        return Refusal(400, f"{param} is missing. Add it.", "missing_required_parameter", param)
    advice = fault["msg"].replace("Input should", "It should")
    return Refusal(400, f"{param} cannot be used. {advice:.300}.", "invalid_value", param)


def _place(body: Any, fault: Mapping[str, Any]) -> str:
    """Such as messages[0].role, without the names of unions' members that Pydantic puts in."""
    steps, place = list(fault["loc"]), ""
    absent = [steps.pop()] if steps and fault["type"] == "missing" else []
    for step in steps:
        if isinstance(body, list) and isinstance(step, int):
            body, place = body[step], f"{place}[{step}]"
        elif isinstance(body, dict) and step != "type" and step == body.get("type"):
            body = body | {"type": None}  # a part's tag, which may also be the name of its field
        elif isinstance(body, dict) and step in body:
            body, place = body[step], f"{place}.{step:.60}"
    return ".".join([place, *absent]).lstrip(".")
