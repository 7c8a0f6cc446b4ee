"""From checked messages to token ids, and the canvases of `read` and `fill`."""
