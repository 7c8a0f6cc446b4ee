"""Builds the ONNX graphs from named components."""
