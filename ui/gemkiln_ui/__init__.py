"""The chat page. It uses only the public Python API; `gemkiln serve` starts it."""

import os

from gemkiln_ui.skip_stubs import skip_stubs

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
skip_stubs()
