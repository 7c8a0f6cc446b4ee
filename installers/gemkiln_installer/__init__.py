"""Installs a kit, and manages the result. It runs on a bare Python from 3.8 on, so that it can say
what is wrong even with a machine whose Python is too old for gemkiln.
"""


class InstallError(Exception):
    """Its text names the cause and the remedy."""


def say(message: str) -> None:
    print(message, flush=True)


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
