"""The settings panel's values, and the options that they stand for."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from gemkiln import Appliance, RequestError, Wait
from gemkiln.options import OPTIONS, Mode, use_of
from gemkiln_ui.chat.numbers import LABELS, typed_value

# Balanced is the checkpoint's own: 48 steps, a bound of 0.1 and a threshold of 0.005.
PACES: dict[str, dict[str, float]] = {
    "fast": {"max_steps": 32, "entropy_bound": 0.3, "confidence_threshold": 0.02},
    "balanced": {},
    "careful": {"max_steps": 96, "entropy_bound": 0.03, "confidence_threshold": 0.002},
}
# On a CPU a step costs by the position, so a short answer comes sooner on a narrow canvas.
NARROW_FIRST: dict[str, Any] = {"canvas_length": "auto"}
DENOISING = [name for name, field in OPTIONS.items() if use_of(field).mode == "diffusion"]
RAW = [name for name in LABELS if name != "seed"]


class Settings(BaseModel):
    """Numbers are as they were typed, and a blank leaves the choice to the pace or the model."""

    system: str = ""
    thinking: bool = False
    pace: Literal["fast", "balanced", "careful"] = "balanced"
    mode: Mode = "diffusion"
    drafter: bool = True
    seed: str = ""
    max_tokens: str = ""
    temperature: str = ""
    top_k: str = ""
    top_p: str = ""
    max_steps: str = ""
    entropy_bound: str = ""
    confidence_threshold: str = ""
    canvas_length: str = ""
    draft_tokens: str = ""
    tools: str = ""
    answer_schema: str = ""

    def options(self, appliance: Appliance) -> dict[str, Any]:
        """The panel outlasts a change of mode or model, so what does not apply is left out."""
        typed = {name: getattr(self, name).strip() for name in LABELS}
        options: dict[str, Any] = {n: typed_value(n, t) for n, t in typed.items() if t}
        mode = self.mode if self.mode in appliance.modes else appliance.modes[0]
        if mode == "diffusion":
            narrow = NARROW_FIRST if (self.pace, appliance.device) == ("fast", "cpu") else {}
            options = PACES[self.pace] | narrow | options | {"draft_tokens": None}
        else:
            options = {name: value for name, value in options.items() if name not in DENOISING}
        if not self.drafter:
            options["draft_tokens"] = 0
        return options | {
            "mode": mode,
            "thinking": self.thinking and appliance.can_think,
            "tools": _parsed(
                "tools", "The tools are", self.tools if appliance.can_call_tools else ""
            ),
            "schema": _parsed("schema", "The schema is", self.answer_schema),
        }

    def faster(self, wait: Wait) -> dict[str, str]:
        """The change of these settings that would shorten a wait, if there is one."""
        if wait.stage == "canvas" and self.pace != "fast":
            return {"pace": "fast"}
        return {"mode": wait.faster["mode"]} if "mode" in wait.faster else {}

    def unusual(self) -> list[str]:
        """A few words on each setting that would surprise someone who had forgotten it."""
        notes = {
            "System prompt": self.system.strip(),
            "Thinking": self.thinking,
            self.pace.capitalize(): self.pace != "balanced" and self.mode == "diffusion",
            "Left to right": self.mode == "autoregressive",
            f"Seed {self.seed.strip():.20}": self.seed.strip(),
            "Raw settings": any(getattr(self, name).strip() for name in RAW),
            "Tools": self.tools.strip(),
            "Schema": self.answer_schema.strip(),
        }
        return [note for note, applies in notes.items() if applies]


def _parsed(option: str, what: str, text: str) -> Any:
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{what} not valid JSON: {error}.", param=option) from None
