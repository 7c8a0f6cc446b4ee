"""Replays runs through transformers. The only part that needs torch."""
