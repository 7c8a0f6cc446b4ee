"""How much of the context a conversation would take with the message that is being written."""

from dataclasses import dataclass
from typing import Literal

from gemkiln_ui.chat.actions import Chat, UnsentMessage
from gemkiln_ui.chat.prompts import prompt_of

# Turns are left out from three quarters on, to leave room for a reply.
NEAR = 0.6


@dataclass(frozen=True)
class Meter:
    tokens: int
    context: int
    level: Literal["fine", "near", "dropping", "over"]


def measure(chat: Chat, unsent: UnsentMessage) -> Meter:
    appliance = chat.holder.appliance
    prompt = prompt_of(chat.thread_with(unsent), unsent.settings.system, chat.files)
    options, context = unsent.settings.options(appliance), appliance.context
    tokens = kept = appliance.count_tokens(prompt, **options)
    if 2 * tokens > context:  # truncation never begins sooner
        kept = appliance.count_tokens(prompt, truncate=True, **options)
    if kept >= context:
        return Meter(tokens, context, "over")
    if kept < tokens:
        return Meter(tokens, context, "dropping")
    return Meter(tokens, context, "near" if tokens > NEAR * context else "fine")
