"""A private, single-machine appliance for DiffusionGemma.

The names below are the public interface. Every other module may change.
"""

from gemkiln.appliance import Appliance
from gemkiln.errors import BundleError, ExportError, GemkilnError, RequestError
from gemkiln.events import CanvasStats, Delta, Progress, Reply, Stats, Step
from gemkiln.options import IMAGE_BUDGETS

__all__ = [
    "IMAGE_BUDGETS",
    "Appliance",
    "BundleError",
    "CanvasStats",
    "Delta",
    "ExportError",
    "GemkilnError",
    "Progress",
    "Reply",
    "RequestError",
    "Stats",
    "Step",
]
