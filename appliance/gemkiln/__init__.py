"""A private, single-machine appliance for DiffusionGemma.

The names below are the public interface. Every other module may change.
"""

from gemkiln.api.appliance import Appliance
from gemkiln.api.stream import Stream
from gemkiln.api.waiting import Wait, WaitEstimator
from gemkiln.backends.library import operator_library
from gemkiln.chat.prompt.raw import RawPrompt
from gemkiln.errors import (
    BundleError,
    BusyError,
    ClosedError,
    ContextError,
    ExportError,
    GemkilnError,
    RequestError,
)
from gemkiln.events import (
    Answer,
    CanvasStats,
    Delta,
    DraftStats,
    Filling,
    Load,
    Logprob,
    Progress,
    Reading,
    Reply,
    Stats,
    Step,
)
from gemkiln.media.attachments import Attachment, View
from gemkiln.options import IMAGE_BUDGETS

__all__ = [
    "IMAGE_BUDGETS",
    "Answer",
    "Appliance",
    "Attachment",
    "BundleError",
    "BusyError",
    "CanvasStats",
    "ClosedError",
    "ContextError",
    "Delta",
    "DraftStats",
    "ExportError",
    "Filling",
    "GemkilnError",
    "Load",
    "Logprob",
    "Progress",
    "RawPrompt",
    "Reading",
    "Reply",
    "RequestError",
    "Stats",
    "Step",
    "Stream",
    "View",
    "Wait",
    "WaitEstimator",
    "operator_library",
]
