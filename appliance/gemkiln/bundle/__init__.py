"""The bundle format: its manifest, model description, tokenizer and graph signatures."""
