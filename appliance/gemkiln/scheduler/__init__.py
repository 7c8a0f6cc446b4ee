"""Continuous batching: which requests are admitted, and which rows run next."""
