"""Quantises, packs and writes weights."""
