"""Reads pictures, PDFs and text files, and sizes pictures for the vision tower."""
