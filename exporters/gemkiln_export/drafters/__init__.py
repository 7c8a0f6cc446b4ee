"""Each kind of drafter's config and graph."""
