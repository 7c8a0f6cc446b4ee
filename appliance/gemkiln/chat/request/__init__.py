"""Checks what a request brings: messages, tools, a schema and options."""
