"""Builds an offline kit, on a connected machine of either architecture."""
