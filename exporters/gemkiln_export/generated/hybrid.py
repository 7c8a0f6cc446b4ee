"""The published geometry of Qwen3.5-27B and of a DSpark for it, for generated weights."""

from gemkiln.bundle.blocks import BlockModel, Markov
from gemkiln.bundle.model import Attention, DeltaNet, Model, Rotary, TextModel, Tokens
from gemkiln_export.generated.geometry import TOKENS, block_layer

LAYERS, VOCABULARY, PERIOD = 64, 248_320, 4
DSPARK_LAYERS, DSPARK_TAPS = 5, (3, 15, 31, 43, 59)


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


def dspark_for(text: TextModel, layers: int = LAYERS) -> BlockModel:
    """In DeepSpec's layout. For a target of fewer `layers`, it has as much less of its own."""
    return BlockModel(
        vocabulary=text.vocabulary,
        width=text.width,
        mlp_width=text.mlp_width,
        layers=(block_layer("global", 24, 4, 256),) * -(-DSPARK_LAYERS * layers // LAYERS),
        epsilon=text.epsilon,
        taps=tuple(sorted({tap * (layers - 1) // (LAYERS - 1) for tap in DSPARK_TAPS})),
        target_layers=layers,
        block_size=7,
        first_row=0,
        mask_token=4,
        own_embedding=True,
        head_tokens=text.vocabulary,
        markov=Markov(rank=256, gated=False),
        confidence="state and token",
    )
