"""The published geometry of Qwen3.5-27B, for generated weights."""

from gemkiln.bundle.model import Attention, DeltaNet, Model, Rotary, TextModel, Tokens
from gemkiln_export.generated.geometry import TOKENS

LAYERS, VOCABULARY, PERIOD = 64, 248_320, 4


def qwen_27b(layers: int = LAYERS, vocabulary: int = VOCABULARY) -> Model:
    """It keeps Gemma's chat format, which is that of the generated tokenizer."""
    rotary = Rotary(theta=1e7**4, span=256, pairs=32)
    attention = Attention(
        kind="global", heads=24, kv_heads=4, head_size=256, has_values=True, rotary=rotary
    )
    recurrent = tuple(index for index in range(layers) if (index + 1) % PERIOD)
    text = TextModel(
        vocabulary=vocabulary,
        width=5120,
        mlp_width=17_408,
        layers=(attention,) * (layers // PERIOD),
        window=262_144,
        max_context=262_144,
        epsilon=1e-6,
        soft_cap=0,
        bidirectional_images=False,
        scaled_embedding=False,
        tied_head=False,
        delta_net=DeltaNet(
            layers=recurrent, key_heads=16, value_heads=48, key_size=128, value_size=128, taps=4
        ),
    )
    tokens = Tokens(end=TOKENS.end, template_names=TOKENS.template_names)
    return Model(architecture="qwen3_5", text=text, vision=None, tokens=tokens, denoising=None)
