"""The chat format of DiffusionGemma and Gemma 4."""
