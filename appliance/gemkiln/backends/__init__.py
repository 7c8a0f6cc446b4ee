"""The devices that run graphs: the `Engine` interface, `cpu/`, `cuda/`, and the choice."""
