"""Schedules denoising and decoding, and runs them on ONNX Runtime."""
