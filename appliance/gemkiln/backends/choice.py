"""Which backend runs a bundle, and why."""

import re
import shlex

from gemkiln.backends.cuda import gpu as cuda
from gemkiln.backends.cuda.gpu import Gpu, NoGpuError
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Target
from gemkiln.errors import BundleError, GemkilnError

NAMES: dict[Target, str] = {"cpu": "the CPU", "cuda": "an NVIDIA GPU"}


def usual_target() -> Target:
    return "cuda" if isinstance(gpu_or_error(), Gpu) else "cpu"


def target_for(device: str) -> Target:
    """Raises if the device cannot be used."""
    if device not in ("auto", *NAMES):
        raise GemkilnError(f"There is no device {device!r}. Use auto, cpu or cuda.")
    if device == "cuda":
        cuda.find_gpu()
    return "cpu" if device == "cpu" else usual_target()


def device_reason(bundle: Bundle, device: str, *, made_for_device: bool) -> str:
    """A sentence on why the bundle runs where it does. Raises if `device` cannot run it.

    The starter is `made_for_device`: it is exported for whichever device is best.
    """
    gpu = None if device == "cpu" else gpu_or_error()
    target = bundle.manifest.target
    made_for = f"{bundle.folder} was exported for {NAMES[target]}"
    if device not in ("auto", target):
        raise BundleError(
            f"{made_for}, and the device {device} cannot run it. Use the device {target}, "
            f"or get one for {device} with: {_command_for_other_target(bundle)}"
        )
    if isinstance(gpu, NoGpuError):
        if target == "cuda":
            raise BundleError(
                f"{made_for}, and {gpu.reason}. {gpu.remedy}, or get one for the CPU with: "
                f"{_command_for_other_target(bundle)}"
            )
        return f"Running on the CPU, because {gpu.reason}."
    if gpu is None:
        return "Running on the CPU, as asked."
    if target == "cpu":
        return (
            f"Running on the CPU, because this bundle was exported for it; to use the "
            f"{gpu.describe()}, run: {_command_for_other_target(bundle)}"
        )
    why = "because it can be used" if made_for_device else "because this bundle is for a GPU"
    return f"Running on the {gpu.describe()}, {'as asked' if device == 'cuda' else why}."


def gpu_or_error() -> Gpu | NoGpuError:
    try:
        return cuda.find_gpu()
    except NoGpuError as error:
        return error


def _command_for_other_target(bundle: Bundle) -> str:
    manifest = bundle.manifest
    other: Target = "cuda" if manifest.target == "cpu" else "cpu"
    stem = re.sub(r"[^\w.+-]+", "-", bundle.folder.name).removesuffix(f"-{manifest.target}")
    words = ["gemkiln", "pull", manifest.source.name, "--target", other]
    words += ["--precision", manifest.precision, "--name", f"{stem.lstrip('.+-')[:90]}-{other}"]
    words += ["--drafter", manifest.drafter.source.name] if manifest.drafter else []
    words += ["--adapter", manifest.adapter.source.name] if manifest.adapter else []
    return shlex.join(words)
