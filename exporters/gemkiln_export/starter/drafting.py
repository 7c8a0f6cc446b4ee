"""Scores the encoder as a left-to-right model, and the drafter against it, on held-out replies."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from gemkiln.chat.prompt.template import compile_template
from gemkiln.families.gemma import markers
from gemkiln_export.generated.tokenizer import TEMPLATE
from gemkiln_export.starter.jobs import JOBS, Exchange
from gemkiln_export.starter.losses import DRAFTS, last_of_each_kind
from gemkiln_export.starter.models import SLIDING, TOKENIZER, WINDOW
from gemkiln_export.starter.score import held_out_cases
from gemkiln_export.starter.sequences import written_reply


@dataclass(frozen=True)
class Following:
    """`acceptance_length` is the tokens that a round of drafts yields, with the target's own."""

    next_token_right: float
    acceptance_length: float


def exchange_ids(exchange: Exchange) -> tuple[list[int], int]:
    """The tokens of its prompt and its right reply, and the prompt's length."""
    prompt = _template().render(
        messages=exchange.messages,
        tools=exchange.tools,
        add_generation_prompt=True,
        bos_token=markers.START_OF_TEXT,
    )
    whole = prompt + written_reply(exchange, thinking=False)
    return TOKENIZER.encode(whole).ids, len(TOKENIZER.encode(prompt).ids)


@cache
def _template() -> Any:
    return compile_template(TEMPLATE)


@torch.no_grad()
def follow_replies(target: Any, drafter: Any, prompts: int) -> Following:
    """Along the right replies to some prompts of each job without pictures."""
    right, rounds = [], []
    for case in (c for job in JOBS if job != "colour" for c in held_out_cases(job, prompts)):
        tokens, position = exchange_ids(case.exchange)
        ids = torch.tensor([tokens])
        encoded = target.model.encoder.language_model(ids, cache=DynamicCache())
        predicted = target.lm_head(encoded.last_hidden_state).argmax(-1)
        right += (predicted[0, position - 1 : -1] == ids[0, position:]).tolist()
        while position < ids.shape[1] - 1:
            rounds.append(1 + _accepted(target, drafter, encoded, ids, position))
            position += rounds[-1]
    return Following(sum(right) / len(right), sum(rounds) / len(rounds))


def _accepted(target: Any, drafter: Any, encoded: Any, ids: Tensor, position: int) -> int:
    """Through the assistant's own `forward`, with the state and keys from before `position`."""
    shared = {
        kind: [
            part[:, :, max(0, position - WINDOW + 1) * (kind == SLIDING) : position]
            for part in both
        ]
        for kind, both in last_of_each_kind(target, encoded.cache).items()
    }
    state = encoded.last_hidden_state[:, position - 1 : position]
    most = min(DRAFTS, ids.shape[1] - position - 2)
    for accepted in range(most):
        embedding = target.model.decoder.embed_tokens(ids[:, position + accepted, None])
        drafted = drafter(
            inputs_embeds=torch.cat([embedding, state], -1),
            position_ids=torch.tensor([[position]]),
            shared_kv_states=shared,
        )
        if drafted.logits.argmax() != ids[0, position + accepted + 1]:
            return accepted
        state = drafted.last_hidden_state
    return most
