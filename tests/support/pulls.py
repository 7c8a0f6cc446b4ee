"""What the tests of `gemkiln pull` share."""

import json
import random

from safetensors.torch import load_file, save

from tests.support.hub import files_of
from tests.support.tools import in_process

PUBLISHED = "google/diffusiongemma-26B-A4B-it"
# A pull's sizes, for a checkpoint of a few megabytes.
SCALED = {
    "SPARE_BYTES": 1_600_000,
    "STEPS_IN_SPARE": 4,
    "PARTS_IN_SPARE": 10,
    "MIXED_PARTS_IN_SPARE": 80,
}


def pull(*arguments, expect=0):
    return in_process("pull", *(arguments or ["diffusiongemma"]), expect=expect).stderr


def is_body(handler, name, _content):
    """A request for a shard's weights, and not for its header."""
    return handler.command == "GET" and name.endswith(".safetensors") and handler.start > 8


def resharded(folder, count, shuffle):
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    names = sorted(tensors)
    if shuffle:
        random.Random(0).shuffle(names)
    places = {
        name: f"part-{index * count // len(names):02}.safetensors"
        for index, name in enumerate(names)
    }
    files = {n: content for n, content in files_of(folder).items() if not n.startswith("model")}
    for shard in set(places.values()):
        files[shard] = save({name: tensors[name] for name in names if places[name] == shard})
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}
