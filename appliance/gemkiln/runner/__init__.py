"""Runs a batch of segments on the bundle's graphs. `drafters/` guess tokens ahead."""
