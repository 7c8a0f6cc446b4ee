"""The environment variables that change how the GPU is used."""

import os

from gemkiln.errors import GemkilnError

FIXED_TACTIC = "ORT_FORCE_DETERMINISTIC_MOE"


def is_set(name: str) -> bool:
    return bool(os.environ.get(name))


def switch(name: str) -> bool:
    if (value := os.environ.get(name) or "0") not in ("0", "1"):
        raise GemkilnError(f"{name}={value} cannot be used. Set it to 1 or 0, or unset it.")
    return value == "1"


def tunes_experts() -> bool:
    return switch("GEMKILN_CUDA_TUNE")


def choose_expert_tactics() -> None:
    """Left to itself, ONNX Runtime times every tactic for every layer's experts at each start, and
    keeps no result. That takes minutes, and its fixed tactic has a tile that suits a canvas. Only
    the environment can choose that one.
    """
    os.environ[FIXED_TACTIC] = str(int(not tunes_experts()))
