"""Where a checkpoint keeps its weights."""

from dataclasses import dataclass

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Names:
    """The modules that hold the text weights, the encoder's own scalars, the vision tower and
    its projection into the text model.
    """

    text: str
    encoder: str
    tower: str = ""
    projector: str = ""
    tied_head: bool = True
    # The modules that a bundle goes without, by what a user would call them.
    left_out: tuple[tuple[str, str], ...] = ()

    @property
    def embedding(self) -> str:
        return f"{self.text}.embed_tokens.weight"

    def is_vision(self, name: str) -> bool:
        return name.startswith(tuple(f"{part}." for part in (self.tower, self.projector) if part))

    def is_left_out(self, name: str) -> bool:
        return any(name.startswith(f"{module}.") for _, module in self.left_out)

    def original(self, name: str) -> str:
        """The name under which a weight that the encoder or head shares is normally stored."""
        if name == HEAD and self.tied_head:
            return self.embedding
        if name.endswith(".layer_scalar"):
            return name
        return name.replace(f"{self.encoder}.", f"{self.text}.")
