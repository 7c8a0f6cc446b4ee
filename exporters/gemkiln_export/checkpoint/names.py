"""Where each architecture's checkpoints keep their weights."""

from dataclasses import dataclass

from gemkiln.bundle.model import Architecture

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Names:
    """The modules that hold the text weights, the encoder's own scalars, and all of vision."""

    text: str
    encoder: str
    vision: str = ""
    tied_head: bool = True

    @property
    def embedding(self) -> str:
        return f"{self.text}.embed_tokens.weight"

    def original(self, name: str) -> str:
        """The name under which a weight that the encoder or head shares is normally stored."""
        if name == HEAD and self.tied_head:
            return self.embedding
        if name.endswith(".layer_scalar"):
            return name
        return name.replace(f"{self.encoder}.", f"{self.text}.")


NAMES: dict[Architecture, Names] = {
    "diffusion_gemma": Names("model.decoder", "model.encoder.language_model", "model.encoder"),
    "gemma4": Names("model.language_model", "model.language_model", "model"),
}
