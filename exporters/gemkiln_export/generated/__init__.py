"""Models with generated weights, for measuring and for sizing a bundle."""
