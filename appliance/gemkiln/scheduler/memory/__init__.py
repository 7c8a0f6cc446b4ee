"""The memory plan, which is made and checked before anything is allocated."""
