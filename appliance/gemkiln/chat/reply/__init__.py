"""From generated token ids to thinking, text, tool calls and log probabilities."""
