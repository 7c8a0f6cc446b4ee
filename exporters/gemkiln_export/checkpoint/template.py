"""Chooses and checks the chat template that goes into a bundle."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from gemkiln.bundle.manifest import TEMPLATE_FILE
from gemkiln.chat.prompt.template import compile_template
from gemkiln.errors import ExportError


def read_template(folder: Path, settings: dict[str, Any], chosen: Path | None) -> tuple[str, str]:
    """The template, and the prompt that it renders for one message."""
    path = chosen or folder / TEMPLATE_FILE
    try:
        stored = chosen or path.exists()
        template = path.read_text("utf-8-sig") if stored else settings.get("chat_template")
        if not isinstance(template, str):
            raise ExportError(f"{path} is missing. Name the model's own with --template.")
        prompt = compile_template(template).render(
            messages=[{"role": "user", "content": "Hello"}],
            add_generation_prompt=True,
            enable_thinking=False,
            bos_token="",
            eos_token="",
        )
        if "Hello" not in prompt:
            raise TemplateError("it leaves the message out")
    except (ExportError, OSError):
        raise
    except Exception as error:  # a template may raise anything that Python does
        raise ExportError(
            f"The chat template {path} is damaged ({error}). "
            "Restore it, or name another with --template."
        ) from None
    return template, prompt
