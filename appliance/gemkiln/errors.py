"""Errors that a user can act on. Each message names the cause and the remedy."""


class GemkilnError(Exception):
    """The base of every error that gemkiln raises on purpose."""


class RequestError(GemkilnError):
    """A prompt, picture or option cannot be used."""


class BundleError(GemkilnError):
    """A bundle is missing, damaged or from a newer gemkiln."""


class ExportError(GemkilnError):
    """A checkpoint cannot be read, or its bundle cannot be written."""


class ContextError(RequestError):
    """A prompt is too long for the context."""


class BusyError(GemkilnError):
    """Every slot is taken and the queue is full. The same request may succeed later."""


class ClosedError(GemkilnError):
    """The Appliance has been closed, or has stopped for good."""
