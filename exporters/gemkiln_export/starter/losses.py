"""What the starter and its drafter are trained to predict."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import DynamicCache

from gemkiln.families.gemma import markers
from gemkiln_export.generated.tokenizer import MARKER_IDS
from gemkiln_export.starter.batches import HIDDEN, IGNORED, Batch, Rows
from gemkiln_export.starter.models import POOL
from gemkiln_export.starter.noising import first_input, next_input, per_canvas
from gemkiln_export.starter.targets import canvas_targets, canvas_weights, next_token_targets

NEXT_TOKEN_WEIGHT = 0.5
BALANCE_WEIGHT = 0.01
DRAFTS = 4


@dataclass(frozen=True)
class Outcome:
    """`wrong` marks the tokens of `rows` whose argmax missed."""

    loss: Tensor
    rows: Rows
    wrong: Tensor


def encode(target: Any, batch: Batch) -> Any:
    encoder = target.model.encoder
    embeddings = encoder.language_model.embed_tokens(batch.text.ids)
    if batch.pictures:
        pictured = (batch.text.ids == MARKER_IDS[markers.IMAGE])[..., None]
        embeddings = embeddings.masked_scatter(pictured, _soft_tokens(encoder, batch))
    return encoder.language_model(
        inputs_embeds=embeddings,
        attention_mask=batch.text_masks,
        position_ids=batch.text.positions,
        cache=DynamicCache(),  # with no window, which the masks apply
    )


def _soft_tokens(encoder: Any, batch: Batch) -> Any:
    """The tower, but for its pooler, which needs a whole picture."""
    tower = encoder.vision_tower
    patches = torch.from_numpy(np.stack([cells.patches for cells in batch.pictures]))
    places = torch.from_numpy(np.stack([cells.places for cells in batch.pictures]))
    padding = torch.zeros(places.shape[:2], dtype=torch.bool)
    states = tower.encoder(tower.patch_embedder(patches, places, padding), None, places)
    pooled = states.last_hidden_state.unflatten(1, (-1, POOL**2)).mean(2)
    return encoder.embed_vision(pooled * tower.pooler.root_hidden_size)


def target_loss(target: Any, batch: Batch, *, self_conditioned: bool) -> Outcome:
    """Denoising the canvases, and the encoder's prediction of each reply's next token."""
    canvas, routes = batch.canvas, []
    hooks = [
        layer.router.register_forward_hook(lambda _module, _inputs, out: routes.append(out))
        for layer in target.model.decoder.layers
    ]
    encoded = encode(target, batch)

    def denoise(ids: Tensor, signal: Tensor | None) -> Any:
        routes.clear()
        states = target.model.decoder(
            ids,
            cache=encoded.cache,
            self_conditioning_logits=signal,
            decoder_attention_mask=batch.canvas_masks,
            decoder_position_ids=canvas.positions,
        )
        return _logits(target, states.last_hidden_state)

    ids, signal = first_input(canvas), None
    shown = ids == canvas.ids
    if self_conditioned:
        with torch.no_grad():
            signal = denoise(ids, None) / (0.6 + 0.2 * per_canvas(canvas)[..., None])
            ids = next_input(canvas, ids, signal)
    logits = denoise(ids, signal)
    for hook in hooks:
        hook.remove()
    replying = batch.text.labels != IGNORED
    following = _logits(target, encoded.last_hidden_state[replying])
    shown |= ids == canvas.ids
    due = canvas_targets(batch, shown)
    weighted = due * canvas_weights(canvas, shown)[..., None]
    loss = (
        cross_entropy(logits.flatten(0, 1), weighted.flatten(0, 1), reduction="sum") / due.sum()
        + NEXT_TOKEN_WEIGHT * cross_entropy(following, next_token_targets(batch))
        + BALANCE_WEIGHT * sum(_imbalance(shares, chosen) for shares, _, chosen in routes)
    )
    return Outcome(loss, canvas, due.gather(-1, logits.argmax(-1, keepdim=True))[..., 0] == 0)


def _logits(target: Any, states: Tensor) -> Any:
    cap = target.final_logit_softcapping
    return torch.tanh(target.lm_head(states) / cap) * cap


def _imbalance(shares: Tensor, chosen: Tensor) -> Tensor:
    """Least when the experts are used equally; without it some are never trained."""
    experts = shares.shape[-1]
    used = chosen.flatten().bincount(minlength=experts) / chosen.numel()
    return experts * (used * shares.mean(0)).sum() - 1


def drafter_loss(drafter: Any, target: Any, batch: Batch) -> Outcome:
    """A round of drafts from every position of every reply, each fed the right token."""
    text = batch.text
    with torch.no_grad():
        encoded = encode(target, batch)
        embeddings = target.model.decoder.embed_tokens(text.ids)
    last_of_kind = last_of_each_kind(target, encoded.cache)
    # At position p it has the state at p - 1 and the keys before p.
    itself = torch.eye(text.ids.shape[1], dtype=torch.bool)
    masks = {kind: mask.masked_fill(itself, HIDDEN) for kind, mask in batch.text_masks.items()}
    state = encoded.last_hidden_state.roll(1, 1)
    drafting = (text.labels != IGNORED) & (text.labels.roll(1, 1) != IGNORED)
    loss, wrong = torch.zeros(()), []
    for ahead in range(DRAFTS):
        labels = text.labels.roll(-ahead, 1)
        drafting = drafting & (labels != IGNORED)
        hidden = drafter.model(
            inputs_embeds=drafter.pre_projection(
                torch.cat([embeddings.roll(-ahead, 1), state], -1)
            ),
            attention_mask=masks,
            position_ids=text.positions,
            shared_kv_states=last_of_kind,
            use_cache=False,
        ).last_hidden_state
        logits = drafter.lm_head(hidden[drafting])
        if drafting.any():
            loss = loss + cross_entropy(logits, labels[drafting]) / DRAFTS
        wrong.append(drafting.masked_scatter(drafting, logits.argmax(-1) != labels[drafting]))
        state = drafter.post_projection(hidden)
    return Outcome(loss, text, wrong[0])


def last_of_each_kind(target: Any, cache: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """The keys and values that a drafter reads."""
    layers = zip(target.config.text_config.layer_types, cache.layers, strict=True)
    return {kind: (layer.keys, layer.values) for kind, layer in layers}
