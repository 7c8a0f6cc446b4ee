"""Denoises a canvas of a CPU bundle with only onnxruntime, numpy and tokenizers.
Usage: python denoise.py BUNDLE LIBRARY PROMPT, where PROMPT has the chat template applied."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

TEXT, CANVAS = 0, 2  # kinds of row
FLOAT, BFLOAT16 = 1, 16  # ONNX's element types
PAGE, NOISE_KEY, SEED = 64, 0x9E3C6B5AD7F41A2B, 0
bundle, options = Path(sys.argv[1]), ort.SessionOptions()
options.register_custom_ops_library(sys.argv[2])  # gemkiln.operator_library()
prefix = "adapted_" if json.loads((bundle / "manifest.json").read_bytes()).get("adapter") else ""
backbone = ort.InferenceSession(
    bundle / f"{prefix}backbone.onnx", options, ["CPUExecutionProvider"]
)
head = ort.InferenceSession(bundle / "head.onnx", options, ["CPUExecutionProvider"])
text, rule = map(json.loads((bundle / "model.json").read_bytes()).get, ["text", "denoising"])
tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
prompt = tokenizer.encode(sys.argv[3], add_special_tokens=False).ids
start, length, pages = len(prompt), rule["canvas_length"], len(prompt) // PAGE + 1
cache = {}
for port in backbone.get_inputs():
    if port.name.startswith(("keys_", "values_")):  # the KV cache; numpy has no bf16 of its own
        dtype, element = ("u2", BFLOAT16) if port.type == "tensor(bfloat16)" else ("f4", FLOAT)
        zeros = np.zeros([pages, *port.shape[1:]], dtype)
        cache[port.name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(zeros, element)


def forward(ids, kind, first, vectors):
    """A text row sees the cache up to itself. A canvas row sees the prompt and the whole canvas."""
    at, zero = first + np.arange(len(ids)), np.zeros(len(ids))
    last, end, canvas = (at, at + 1, 0) if kind == TEXT else (zero + first, zero + first, len(ids))
    rows = {"token_ids": ids, "row_kinds": zero + kind, "positions": at, "sequences": zero}
    rows["writes"] = zero + (kind == TEXT)
    for layers in {layer["kind"] for layer in text["layers"]}:
        begin = np.maximum(last - text["window"] + 1, 0) if layers == "sliding" else zero
        rows[f"{layers}_visible"] = np.stack([begin, end, zero, zero + canvas], axis=1)
        rows[f"{layers}_page_table"] = [range(pages)]
    feeds = {name: np.array(row, "i4") for name, row in rows.items()} | {"vectors": vectors}
    feeds = {name: ort.OrtValue.ortvalue_from_numpy(feed) for name, feed in feeds.items()} | cache
    hidden, *new = backbone.run_with_ort_values(["hidden", *map("updated_{}".format, cache)], feeds)
    cache.update(zip(cache, new, strict=True))
    return hidden.numpy().copy()


def counters(purpose, step):  # any random numbers would do; these give gemkiln's own reply
    key = hashlib.blake2b(f"{SEED:x} {purpose} {step}".encode(), digest_size=8).digest()
    return (np.arange(start, start + length, dtype="u8") << 16) + np.frombuffer(key, "<u8")


def noise(step):  # uniform tokens, from the Squares generator
    state = first = counters("renoise", step) * NOISE_KEY
    for addend in (first, first + NOISE_KEY, first):
        state = (mixed := state * state + addend) << 32 | mixed >> 32
    return ((state * state + first + NOISE_KEY >> 32) * text["vocabulary"] >> 32).astype("i4")


forward(prompt, TEXT, 0, np.zeros((start, text["width"]), "f4"))
ids, soft, draft, one = noise(1), np.zeros((length, text["width"]), "f4"), [], np.ones(length, "f4")
for step, left in enumerate(np.arange(rule["max_steps"], 0, -1) / rule["max_steps"], 1):
    heat = one * float(np.interp(left, [0, 1], [rule["min_temperature"], rule["max_temperature"]]))
    feeds = {"hidden": forward(ids, CANVAS, start, soft), "counters": counters("draw", step)}
    feeds |= {"temperature": heat, "draw_temperature": heat, "top_p": one, "dropped_mass": 0 * one}
    feeds |= {"chosen_rows": np.arange(length, dtype="i4"), "top_k": np.zeros(length, "i4")}
    previous, (draft, drawn, entropy, soft) = draft, head.run(None, feeds)
    print(draft.tolist())
    if np.array_equal(draft, previous) and entropy.mean() < rule["confidence_threshold"]:
        break
    order = np.argsort(entropy, kind="stable")  # keep the surest tokens, and renoise the rest
    kept = order[np.cumsum(entropy[order], dtype="f8") - entropy[order] <= rule["entropy_bound"]]
    ids = np.where(np.isin(np.arange(length), kept), drawn, noise(step + 1))
print(tokenizer.decode(draft.tolist()))
