"""Lowers a checkpoint to a bundle. `gemkiln export` is its public interface."""

import os

# Export needs no torch, so transformers' notice that it is missing would only mislead.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
