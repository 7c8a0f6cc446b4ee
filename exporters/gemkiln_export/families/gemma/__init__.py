"""DiffusionGemma and Gemma 4."""
