"""Holds a reply to a JSON Schema or a choice of tools, with llguidance."""
