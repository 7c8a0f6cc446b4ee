"""Finds and reads a checkpoint."""
