"""The KV cache: its pages, remembered prefixes, and its buffers on the device."""
