"""The drafters that are published for Google's Gemma 4 26B, for a pull to list."""

from gemkiln_export.hub.names import PUBLISHED, PUBLISHED_DRAFTER

CHOICES = {
    PUBLISHED["gemma4"]: {
        PUBLISHED_DRAFTER: "the default; a token at a time, for chat and for a CPU",
        "z-lab/gemma-4-26B-A4B-it-DFlash": "15 tokens a pass, for code and JSON on a GPU",
        "makora-ai/gemma4-26b-a4b-dspark": "a DSpark, whose blocks are cut where it is unsure",
    }
}
