"""ChatML, and the calls that Qwen3.5 adds to it."""
