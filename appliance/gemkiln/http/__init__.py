"""The OpenAI protocol and our own routes. They only translate to and from the Python API."""
