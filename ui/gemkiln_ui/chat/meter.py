"""How much of the context a conversation would take with the message that is being written."""

from dataclasses import dataclass
from typing import Literal

from gemkiln_ui.chat.actions import Chat, UnsentMessage

# Turns are left out from three quarters on, to leave room for a reply.
NEAR = 0.6


@dataclass(frozen=True)
class Meter:
    tokens: int
    context: int
    level: Literal["fine", "near", "dropping", "over"]


def measure(chat: Chat, unsent: UnsentMessage) -> Meter:
    appliance = chat.holder.appliance
    options, context = unsent.settings.options(appliance), appliance.context
    fit = chat.prompts.fit(appliance, chat.thread_with(unsent), unsent.settings.system, options)
    tokens, kept = fit.tokens, fit.kept_tokens
    if kept >= context:
        return Meter(tokens, context, "over")
    if kept < tokens:
        return Meter(tokens, context, "dropping")
    return Meter(tokens, context, "near" if tokens > NEAR * context else "fine")
