"""LoRA adapters: reads one, and applies it to a finished bundle's graphs."""
