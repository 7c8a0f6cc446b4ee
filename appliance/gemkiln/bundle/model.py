"""What a bundle records about its model, independent of the target it was lowered for."""

from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

LayerKind = Literal["sliding", "global"]
Architecture = Literal["diffusion_gemma", "gemma4", "llama", "qwen3_5"]
ChatFormatName = Literal["gemma", "chatml", "qwen"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Rotary(Record):
    """Pair i turns at `theta ** (-2 * i / span) / factor`; pairs from `pairs` on do not turn."""

    theta: float
    span: PositiveInt
    pairs: NonNegativeInt
    factor: float = 1.0


class Attention(Record):
    kind: LayerKind
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    has_values: bool
    rotary: Rotary


class DeltaNet(Record):
    """The linear-attention layers of a hybrid. `layers` are their places among all its layers."""

    layers: tuple[NonNegativeInt, ...]
    key_heads: PositiveInt
    value_heads: PositiveInt
    key_size: PositiveInt
    value_size: PositiveInt
    # Of the causal convolution.
    taps: PositiveInt

    @property
    def channels(self) -> int:
        """Of queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


class TextModel(Record):
    """A dense model has no `experts`. `layers` are those that attend to cached keys."""

    vocabulary: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    experts: NonNegativeInt = 0
    experts_per_token: NonNegativeInt = 0
    expert_width: NonNegativeInt = 0
    layers: tuple[Attention, ...]
    window: PositiveInt
    max_context: PositiveInt
    epsilon: float
    soft_cap: NonNegativeFloat
    bidirectional_images: bool
    # As in Gemma 4: a picture's tokens see ahead only in sliding layers, and keep to the window.
    windowed_images: bool = False
    # Whether an embedding is multiplied by the root of `width`.
    scaled_embedding: bool = True
    tied_head: bool = True
    delta_net: DeltaNet | None = None

    @property
    def depth(self) -> int:
        return len(self.layers) + (len(self.delta_net.layers) if self.delta_net else 0)

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(dict.fromkeys(layer.kind for layer in self.layers))

    def last_layer(self, kind: LayerKind) -> int:
        return max(index for index, layer in enumerate(self.layers) if layer.kind == kind)


class VisionModel(Record):
    width: PositiveInt
    mlp_width: PositiveInt
    layers: NonNegativeInt
    attention: Attention
    patch_size: PositiveInt
    pool_size: PositiveInt
    max_position: PositiveInt
    epsilon: float
    standardize: bool


class Tokens(Record):
    """A model without a vision tower has no image tokens."""

    end: tuple[int, ...]
    image: int | None = None
    image_start: int | None = None
    image_end: int | None = None
    template_names: dict[str, str]
    # Whether the tokenizer puts `bos_token` before a plain text.
    starts_text: bool = True


class Denoising(Record):
    """The defaults are the published checkpoint's, and transformers' where one gives none."""

    canvas_length: PositiveInt = 256
    max_steps: PositiveInt = 48
    min_temperature: NonNegativeFloat = 0.4
    max_temperature: NonNegativeFloat = 0.8
    entropy_bound: NonNegativeFloat = 0.1
    confidence_threshold: NonNegativeFloat = 0.005
    stable_steps: NonNegativeInt = 1


class Sampling(Record):
    """For left-to-right requests that name none. The defaults are Gemma 4's."""

    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: int = Field(default=64, ge=0, lt=2**31)
    top_p: float = Field(default=0.95, gt=0, le=1)


class Model(Record):
    architecture: Architecture
    chat_format: ChatFormatName = "gemma"
    text: TextModel
    vision: VisionModel | None
    tokens: Tokens
    denoising: Denoising | None
    sampling: Sampling = Sampling()

    @model_validator(mode="before")
    @classmethod
    def _with_architecture(cls, fields: Any) -> Any:
        """Before format 4 only the manifest named it, and only DiffusionGemma denoised."""
        if not isinstance(fields, dict):
            return fields
        return {"architecture": "diffusion_gemma" if fields.get("denoising") else "gemma4"} | fields


class Centroids(Record):
    """A head that scores only the tokens of the `chosen` best of `count` equal clusters."""

    count: PositiveInt
    chosen: PositiveInt


class Assistant(Record):
    """Gemma 4's drafter. Each layer reads the cache of the target's last layer of its kind."""

    vocabulary: PositiveInt
    target_width: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    layers: tuple[Attention, ...]
    window: PositiveInt
    epsilon: float
    tied_head: bool
    centroids: Centroids | None

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(dict.fromkeys(layer.kind for layer in self.layers))
