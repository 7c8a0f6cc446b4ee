"""The HTTP server: its gate, limits and errors. `protocols/` has the wire protocols."""
