"""A translator for each wire protocol, over the public Python API."""
