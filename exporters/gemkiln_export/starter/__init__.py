"""Trains the starter model and its drafter. Needs torch."""
