"""Models with generated weights, for measuring and for a first look."""
