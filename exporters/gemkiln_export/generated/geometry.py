"""The published geometry, for generated weights."""

from gemkiln.bundle.blocks import BlockModel
from gemkiln.bundle.model import (
    Assistant,
    Attention,
    Denoising,
    LayerKind,
    Model,
    Rotary,
    TextModel,
    Tokens,
    VisionModel,
)
from gemkiln.families.gemma import markers
from gemkiln_export.generated.tokenizer import END_IDS, MARKER_IDS

TOKENS = Tokens(
    end=END_IDS,
    image=MARKER_IDS[markers.IMAGE],
    image_start=MARKER_IDS[markers.IMAGE_OPEN],
    image_end=MARKER_IDS[markers.IMAGE_CLOSE],
    template_names={"bos_token": markers.START_OF_TEXT},
)


def _attention(kind: LayerKind, heads: int, kv_heads: int, size: int) -> Attention:
    sliding = kind == "sliding"
    rotary = Rotary(theta=1e4 if sliding else 1e6, span=size, pairs=size // (2 if sliding else 8))
    return Attention(
        kind=kind, heads=heads, kv_heads=kv_heads, head_size=size, has_values=sliding, rotary=rotary
    )


def _vision(width: int, mlp_width: int, layers: int, heads: int) -> VisionModel:
    size = width // heads
    rotary = Rotary(theta=100, span=size // 2, pairs=size // 4)
    return VisionModel(
        width=width,
        mlp_width=mlp_width,
        layers=layers,
        attention=Attention(
            kind="global",
            heads=heads,
            kv_heads=heads,
            head_size=size,
            has_values=True,
            rotary=rotary,
        ),
        patch_size=16,
        pool_size=3,
        max_position=10_240,
        epsilon=1e-6,
        standardize=True,
    )


FULL_SIZE = Model(
    architecture="diffusion_gemma",
    text=TextModel(
        vocabulary=262_144,
        width=2816,
        mlp_width=2112,
        experts=128,
        experts_per_token=8,
        expert_width=704,
        layers=((_attention("sliding", 16, 8, 256),) * 5 + (_attention("global", 16, 2, 512),)) * 5,
        window=1024,
        max_context=262_144,
        epsilon=1e-6,
        soft_cap=30,
        bidirectional_images=True,
    ),
    vision=_vision(width=1152, mlp_width=4304, layers=27, heads=16),
    tokens=TOKENS,
    denoising=Denoising(),
)

FULL_SIZE_DRAFTER = Assistant(
    vocabulary=FULL_SIZE.text.vocabulary,
    target_width=FULL_SIZE.text.width,
    width=1024,
    mlp_width=8192,
    layers=FULL_SIZE.text.layers[-4:],
    window=FULL_SIZE.text.window,
    epsilon=1e-6,
    tied_head=True,
    centroids=None,
)


def block_layer(kind: LayerKind, heads: int, kv_heads: int, size: int) -> Attention:
    rotary = Rotary(theta=1e6, span=size, pairs=size // 2)
    return Attention(
        kind=kind, heads=heads, kv_heads=kv_heads, head_size=size, has_values=True, rotary=rotary
    )


# z-lab/gemma-4-26B-A4B-it-DFlash
FULL_SIZE_DFLASH = BlockModel(
    vocabulary=FULL_SIZE.text.vocabulary,
    width=FULL_SIZE.text.width,
    mlp_width=5632,
    layers=(block_layer("sliding", 32, 8, 128),) * 4 + (block_layer("global", 32, 8, 128),),
    epsilon=1e-6,
    taps=(1, 6, 11, 17, 22, 27),
    target_layers=30,
    block_size=16,
    first_row=1,
    mask_token=4,
    window=2048,
    causal=("sliding",),
    soft_cap=30,
)
