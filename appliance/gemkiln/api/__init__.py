"""The Python API: `Appliance`, its streams and batches, and the holder of a served model."""
