"""Each kind of drafter's config and graph, and adding a drafter to a bundle."""
