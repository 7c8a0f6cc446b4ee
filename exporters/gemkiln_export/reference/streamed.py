"""transformers' own model, with each weight in memory only while its module runs.

The embedding table stays loaded. Experts are read one at a time, as the reference indexes them,
but for those with an adapter, whose update PEFT adds to the whole stack.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    DiffusionGemmaForBlockDiffusion,
    Gemma4ForCausalLM,
    Gemma4ForConditionalGeneration,
    Gemma4VisionConfig,
    LlamaForCausalLM,
    Qwen3_5ForCausalLM,
)

from gemkiln_export.checkpoint.folder import local_tensors
from gemkiln_export.checkpoint.inventory import Inventory, Tensor
from gemkiln_export.checkpoint.tensors import ALL_ROWS
from gemkiln_export.families import family_in
from gemkiln_export.reference.adapting import attach_adapter
from gemkiln_export.reference.rounding import Rounding

CLASSES: dict[str, Any] = {
    "diffusion_gemma": DiffusionGemmaForBlockDiffusion,
    "gemma4": Gemma4ForConditionalGeneration,
    "gemma4_text": Gemma4ForCausalLM,
    "llama": LlamaForCausalLM,
    "qwen3_5_text": Qwen3_5ForCausalLM,
}
READ_BY_A_PARENT = (".patch_embedder.", ".conv1d.")


def unrounded(name: str, weight: torch.Tensor) -> torch.Tensor:
    return weight


class _Stack:
    """Stands in for a stack of experts' matrices."""

    def __init__(self, read: Callable[[slice], torch.Tensor]) -> None:
        self._read = read

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        return self._read(slice(int(expert), int(expert) + 1))[0]


@contextmanager
def streamed_model(
    folder: Path,
    rounding: Rounding = unrounded,
    dtype: torch.dtype = torch.float32,
    adapter: Path | None = None,
) -> Iterator[Any]:
    config = AutoConfig.from_pretrained(folder, local_files_only=True)
    family, tensors = family_in(folder, str(folder)), local_tensors(folder)
    names = family.names(family.describe(folder, {}, {}), tensors.names())
    has_tower = any(map(names.is_vision, tensors.names()))
    if config.model_type == "diffusion_gemma" and config.vision_config is None:
        config.vision_config = Gemma4VisionConfig()  # the class needs one, though it never runs
    if config.model_type == "qwen3_5":  # a bundle has its text model alone
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        config = config.text_config
    with torch.device("meta"):
        model = CLASSES[config.model_type]._from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
    _compute_buffers(model)
    inventory = Inventory(tensors, names)

    def read(tensor: Tensor, rows: slice = ALL_ROWS) -> torch.Tensor:
        return rounding(tensor.name, torch.from_numpy(tensor.read(rows))).to(dtype)

    stored = inventory.take(
        names.embedding, config.get_text_config().vocab_size, config.get_text_config().hidden_size
    )
    table = torch.empty(stored.shape, dtype=dtype)
    for rows in stored.slices():
        table[rows] = read(stored, rows)

    def is_absent(name: str) -> bool:
        return names.is_vision(name) and not has_tower

    placeholders, modules = model.state_dict(), dict(model.named_modules())
    if adapter:
        attach_adapter(model, adapter, is_absent)
    for name, placeholder in placeholders.items():
        if is_absent(name):
            continue
        owner, _, attribute = name.rpartition(".")
        module, wrapper = modules[owner], model.get_submodule(owner)
        if config.model_type.endswith("_text"):  # its weights may keep their multimodal names
            name = name.replace("model.", f"{names.text}.", 1)
        tensor = inventory.take(names.original(name), *placeholder.shape)
        delattr(module, attribute)
        if names.original(name) == names.embedding:
            setattr(module, attribute, table)
        elif owner.endswith(".experts") and wrapper is module:
            setattr(module, attribute, _Stack(partial(read, tensor)))
        elif len(tensor.shape) == 1 or any(part in name for part in READ_BY_A_PARENT):
            setattr(module, attribute, read(tensor))
        else:
            _load_while_running(wrapper, module, attribute, partial(read, tensor))
    try:
        yield model.eval()
    finally:
        # Its hooks keep the model from being freed at once, and the next one needs the room.
        table.set_(torch.UntypedStorage())


def _load_while_running(
    wrapper: Any, module: Any, attribute: str, read: Callable[[], torch.Tensor]
) -> None:
    """`wrapper` is PEFT's around the module, or else the module itself."""
    wrapper.register_forward_pre_hook(
        lambda *_: setattr(module, attribute, torch.nn.Parameter(read(), requires_grad=False))
    )
    wrapper.register_forward_hook(lambda *_: delattr(module, attribute))


def _compute_buffers(model: Any) -> None:
    """Buffers that no checkpoint stores were left empty on the meta device."""
    for module in list(model.modules()):
        if hasattr(module, "rotary_emb"):
            module.rotary_emb = type(module.rotary_emb)(module.rotary_emb.config)
        if hasattr(module, "embed_scale"):
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
