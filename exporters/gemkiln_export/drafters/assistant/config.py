"""Reads an assistant's config.json."""

from pathlib import Path

from gemkiln.bundle.model import Assistant, Centroids
from gemkiln_export.checkpoint.config import configuration, require
from gemkiln_export.families.gemma.config import GELU, attention_of


def describe_assistant(folder: Path) -> Assistant:
    with configuration(folder) as config:
        text, centroids = config.text_config, None
        require("hidden_activation", text.hidden_activation, GELU)
        require("attention_bias", text.attention_bias, False)
        if config.use_ordered_embeddings:
            centroids = Centroids(
                count=config.num_centroids, chosen=config.centroid_intermediate_top_k
            )
            if text.vocab_size % centroids.count or centroids.chosen > centroids.count:
                raise ValueError("its centroids do not divide its vocabulary, or are too few")
        return Assistant(
            vocabulary=text.vocab_size,
            target_width=config.backbone_hidden_size,
            width=text.hidden_size,
            mlp_width=text.intermediate_size,
            layers=tuple(attention_of(text, index) for index in range(text.num_hidden_layers)),
            window=text.sliding_window,
            epsilon=text.rms_norm_eps,
            tied_head=config.tie_word_embeddings,
            centroids=centroids,
        )
