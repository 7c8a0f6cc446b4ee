"""A translator for each wire protocol, over the public Python API.

`protocol.py` says what a translator is made of, and `served.py` lists their routes.
"""
