"""From messages to a prompt, and from generated tokens to a reply, for any chat format."""
