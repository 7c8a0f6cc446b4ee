"""The chat page. It uses only the public Python API; `gemkiln serve` starts it."""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
