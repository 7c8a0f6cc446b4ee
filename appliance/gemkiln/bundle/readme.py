"""The README of a new bundle, for someone who has the folder and not gemkiln's docs."""

from gemkiln.bundle import contract
from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Model

README_FILE = "README.md"

OPENING = """\
# A gemkiln bundle

A `{architecture}` model as ONNX graphs, at precision `{precision}`, for the target `{target}`.
`manifest.json` names its source, whose licence still applies. It also has the SHA-256 of each file,
this one included, so put any notes of your own in another file.

```sh
gemkiln chat FOLDER    # or: gemkiln serve FOLDER
```

## In plain ONNX Runtime

The graphs use operators of the domain `{domain}`. Keep the `.weights` files beside them.
If `manifest.json` names an `adapter`, open `adapted_backbone.onnx` and `adapted_vision.onnx` in
place of `backbone.onnx` and `vision.onnx`, which are the base model alone.

"""
LOADING: dict[Target, str] = {
    "cpu": """\
Register the operator library that comes with gemkiln:

```python
import gemkiln
import onnxruntime

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(str(gemkiln.operator_library()))
backbone = onnxruntime.InferenceSession("backbone.onnx", options, ["CPUExecutionProvider"])
```
""",
    "cuda": """\
Each of those operators has a standard-ONNX body in the graph, so no library is needed, except for
a hybrid's `DeltaNet`. The graphs compute in bf16, need the CUDA provider, and take the table in
`embedding.weights` as their input `table`.

```python
import onnxruntime

backbone = onnxruntime.InferenceSession("backbone.onnx", providers=["CUDAExecutionProvider"])
```
""",
}
CLOSING = """\
`backbone.onnx` takes packed rows and a paged KV cache, and returns hidden states. `head.onnx` draws
tokens from those. `model.json` has the geometry, and `tokenizer.json` and `chat_template.jinja`
make the prompt. In gemkiln's source, `docs/bundle.md` describes every input and output, and
`examples/denoise.py` denoises a canvas with only onnxruntime, numpy and tokenizers.
"""


def readme(model: Model, precision: Precision, target: Target) -> bytes:
    """It leaves out the source's name, so that equal weights give equal files from any source."""
    opening = OPENING.format(
        architecture=model.architecture, precision=precision, target=target, domain=contract.DOMAIN
    )
    return "\n".join([opening + LOADING[target], CLOSING]).encode()
