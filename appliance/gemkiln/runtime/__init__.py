"""Schedules denoising and runs it on ONNX Runtime."""
