"""The `gemkiln` command."""
