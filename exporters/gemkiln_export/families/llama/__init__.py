"""Llama, and Qwen3.5: a Llama with DeltaNet layers, gates and head norms."""
