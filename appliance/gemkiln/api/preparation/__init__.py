"""The stage before the queue: parsing, files, the template and tokenising, within limits."""
