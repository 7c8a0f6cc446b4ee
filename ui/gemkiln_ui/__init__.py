"""The chat page, which `gemkiln serve` starts."""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
