"""The KV cache: one pool of pages, each sequence's state, remembered prefixes, and buffers."""
