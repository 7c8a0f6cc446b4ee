"""Each model family's config, tensor names and layer formulas."""
