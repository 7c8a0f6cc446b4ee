"""The model store: bundles by name, their locks and checks, and the starter."""
