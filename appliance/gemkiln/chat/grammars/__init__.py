"""Guided decoding: the grammar of a reply, and the token masks that enforce it."""
