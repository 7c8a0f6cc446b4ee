"""Runs a CUDA bundle on an NVIDIA GPU. docs/cuda.md describes it."""
