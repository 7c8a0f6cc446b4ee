"""Records what the makers' own code drafts, for tests/runner/drafters/test_blocks.py.

    python -m tests.runner.drafters.makers.record target WORK       # in gemkiln's environment
    python -m tests.runner.drafters.makers.record drafters WORK     # in the makers'

The makers' has torch, transformers 5.10.2, dflash 0.1.0, speculators 0.9.0, specforge 0.2.0, and on
PYTHONPATH github.com/deepseek-ai/DeepSpec at afdfa7c.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.numpy import load_file
from transformers import DynamicCache, Gemma4TextConfig, Qwen3Config

from tests.support import block_drafters as shared

SLIDING, FULL = "sliding_attention", "full_attention"
WIDTH, VOCABULARY, MASK, BLOCK = 64, 384, 4, 5
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 24,
}
WINDOWED = {"layer_types": [SLIDING, FULL], "sliding_window": 30, "use_sliding_window": True}
DSPARK = {
    "markov_rank": 12,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def record_target(work):
    from tests.support import small_models

    folder = small_models.save(shared.TARGET, work / "target")
    model = small_models.oracle(folder)
    message = {"role": "user", "content": small_models.prompt_of(shared.PROMPT_TOKENS)}
    tokenizer = small_models.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
    # The whole model would take an image token in the reply for a picture's place.
    ids, text = ids["input_ids"], model.model.language_model
    for _ in range(shared.REPLY_TOKENS):
        ids = torch.cat([ids, model.lm_head(text(ids).last_hidden_state[:, -1:]).argmax(-1)], dim=1)
    states = text(ids, output_hidden_states=True).hidden_states
    torch.save((ids, states, model.lm_head.weight.data), work / "target.pt")


def filled(model):
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(shared.weight(name, tuple(tensor.shape))))
    return model.eval()


def block_at(ids, anchor):
    return torch.tensor([[ids[0, anchor], *[MASK] * (BLOCK - 1)]])


def z_lab(ids, states, table):
    from dflash.model import DFlashDraftModel, extract_context_feature

    own = {"mask_token_id": MASK, "target_layer_ids": [0, 1]}
    settings = {"block_size": BLOCK, "num_target_layers": 3, "final_logit_softcapping": 30.0}
    model = filled(
        DFlashDraftModel(Qwen3Config(**SIZES, **WINDOWED, **settings, dflash_config=own))
    )

    def draft(anchor):
        hidden = model(
            target_hidden=extract_context_feature(states, model.target_layer_ids)[:, :anchor],
            noise_embedding=table[block_at(ids, anchor)] * WIDTH**0.5,  # as Gemma embeds
            position_ids=torch.arange(anchor + BLOCK)[None],
        )
        return model.compute_logits(hidden[0, 1 - BLOCK :], lambda x: x @ table.T), None

    return model, draft


def deepspec(ids, states, _, gemma=False, **changes):
    from deepspec.eval.dspark import draft_ops
    from deepspec.modeling.dspark import extract_context_feature

    settings = {
        "target_layer_ids": [-1, 1],
        "num_target_layers": 3,
        "layer_types": [FULL] * 2,
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "num_anchors": 1,
        "tie_word_embeddings": False,
        **SIZES | DSPARK | changes,
    }
    if gemma:
        model = draft_ops.Gemma4DSparkModel(Gemma4TextConfig(**settings))
    else:
        model = draft_ops.Qwen3DSparkModel(Qwen3Config(**settings))
    context = extract_context_feature(states, filled(model).target_layer_ids)

    def draft(anchor):
        given = {"draft_input_ids": block_at(ids, anchor), "block_size": BLOCK}
        hidden = draft_ops.forward_dspark_draft_block(
            model,
            position_ids=torch.arange(anchor + BLOCK)[None],
            past_key_values_draft=DynamicCache(),
            target_hidden_states=context[:, :anchor],
            start=anchor,
            **given,
        )
        with mock.patch.object(draft_ops, "logits_to_probs", lambda logits, _: logits):
            made = draft_ops.build_dspark_proposal(
                model, block_hidden=hidden, temperature=0, confidence_threshold=0, **given
            )
        return made.draft_probs[0], made.confidence_logits

    return model, draft


def specforge(ids, states, table):
    from specforge.modeling.draft.dflash import extract_context_feature
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = DSPARK | {"mask_token_id": MASK, "target_layer_ids": [0, 1], "projector_type": "dspark"}
    config = Qwen3Config(**SIZES, block_size=BLOCK, num_target_layers=3, dflash_config=own)
    model = filled(DSparkDraftModel(config))

    def draft(anchor):
        hidden = model(
            target_hidden=extract_context_feature(states, model.target_layer_ids)[:, :anchor],
            noise_embedding=table[block_at(ids, anchor)],
            position_ids=torch.arange(anchor + BLOCK)[None],
            is_causal=False,
        )
        tokens, logits = model.markov_head.sample_block_tokens(
            hidden @ table.T, first_prev_token_ids=ids[:, anchor], hidden_states=hidden
        )
        previous = torch.cat([ids[:, anchor, None], tokens[:, :-1]], dim=1)
        return logits[0], model.predict_confidence(hidden, prev_token_ids=previous)

    return model, draft


def speculators(ids, states, table, method, **settings):
    """It has no code that drafts, so this runs its training pass on the block's own drafts."""
    import speculators.models as models
    from speculators.models.dflash import core

    layers = Qwen3Config(**SIZES, **WINDOWED, attn_implementation="eager")
    config = getattr(models, f"{method}SpeculatorConfig")(
        transformer_layer_config=layers,
        block_size=BLOCK,
        aux_hidden_state_layer_ids=[1, 2],
        mask_token_id=MASK,
        **settings,
    )
    model = filled(getattr(models, f"{method}DraftModel")(config))
    model.embed_tokens.weight.copy_(table)
    tokens = torch.arange(VOCABULARY)
    if model.use_draft_vocab:
        tokens = tokens[model.t2d]
    else:
        model.lm_head.weight.copy_(table)
    context = torch.cat([states[index] for index in model.target_layer_ids], dim=-1)
    first, ones = int(not config.sample_from_anchor), torch.ones_like(ids)

    def run(ids, anchor):
        chosen = torch.tensor([anchor]), torch.tensor([True])
        with (
            mock.patch.object(core, "select_anchors", return_value=chosen),
            mock.patch(f"{type(model).__module__}.compute_metrics", return_value=(0, {})) as scored,
        ):
            model(context, ids, ones, states[-1], ones, max_anchors=1)
        logits = torch.full((BLOCK - first, VOCABULARY), -torch.inf)
        logits[:, tokens] = scored.call_args.args[0][0, first:]
        return logits, scored.call_args.args[2][:, first:] if method == "DSpark" else None

    def draft(anchor):
        own = ids.clone()
        for ahead in range(BLOCK - first):
            logits, confidences = run(own, anchor)
            own[0, anchor + ahead + 1] = logits[ahead].argmax()
        return logits, confidences

    return model, draft


CASES = {
    "z-lab": z_lab,
    "deepspec": deepspec,
    "deepspec-dflash": partial(deepspec, markov_rank=0, enable_confidence_head=False),
    "deepspec-gemma": partial(
        deepspec,
        gemma=True,
        markov_head_type="gated",
        confidence_head_with_markov=False,
        global_head_dim=32,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=3.0,
    ),
    "specforge": specforge,
    "speculators": partial(speculators, method="DSpark", draft_vocab_size=288, markov_rank=12),
    "speculators-dflash": partial(
        speculators, method="DFlash", draft_vocab_size=288, sliding_window_non_causal=True
    ),
}


def record_drafters(work):
    target, checkpoints = torch.load(work / "target.pt"), {}
    numbers = {"ids": target[0][0].numpy()}
    for case, make in CASES.items():
        model, draft = make(*target)
        model.save_pretrained(work / case)
        tensors = load_file(work / case / "model.safetensors")
        checkpoints[case] = {
            "config": json.loads((work / case / "config.json").read_text()),
            "tensors": {name: tensor.shape for name, tensor in sorted(tensors.items())},
        }
        logits, confidences = zip(*map(draft, shared.ANCHORS), strict=True)
        numbers[f"{case} tokens"] = torch.stack(logits).argmax(-1).numpy()
        numbers[f"{case} logits"] = torch.stack(logits)[..., :: shared.STRIDE].numpy()
        if confidences[0] is not None:
            numbers[f"{case} confidences"] = torch.cat(confidences).sigmoid().numpy()
    lines = (f"{json.dumps(case)}: {json.dumps(saved)}" for case, saved in checkpoints.items())
    (shared.RECORD / "checkpoints.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(shared.RECORD / "drafts.npz", **numbers)


if __name__ == "__main__":
    with torch.no_grad():
        {"target": record_target, "drafters": record_drafters}[sys.argv[1]](Path(sys.argv[2]))
