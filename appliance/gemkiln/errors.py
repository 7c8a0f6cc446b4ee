"""Errors that a user can act on. Each message names the cause and the remedy."""


class GemkilnError(Exception):
    """The base of every error that gemkiln raises on purpose.

    `code` is its kind and `param` the option or argument at fault, so that no program need read
    the message. Either may be None.
    """

    code: str | None = None

    def __init__(self, *args: object, code: str | None = None, param: str | None = None) -> None:
        super().__init__(*args)
        self.code, self.param = code or self.code, param


class RequestError(GemkilnError):
    """A prompt, picture or option cannot be used."""


class BundleError(GemkilnError):
    """A bundle is missing, damaged or from a newer gemkiln."""


class ExportError(GemkilnError):
    """A checkpoint cannot be read, or its bundle cannot be written."""


class ContextError(RequestError):
    """A prompt is too long for the context."""

    code = "context_length_exceeded"


class BusyError(GemkilnError):
    """Every slot is taken and the queue is full. The same request may succeed later."""

    code = "queue_full"


class ClosedError(GemkilnError):
    """The Appliance has been closed, or has stopped for good."""

    code = "shutting_down"
