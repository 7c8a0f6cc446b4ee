"""JSON values and JSON Schemas: checking, resolving and simplifying them."""
