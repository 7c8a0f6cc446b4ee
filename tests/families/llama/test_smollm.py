"""Real trained weights, from the hub to each protocol."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemkiln import Appliance, RawPrompt, RequestError
from gemkiln_export.export import export

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "What is 127 + 3450?",
    "Write a Python function that reverses a string.",
    "Translate 'good morning' into Spanish.",
    "Name three planets.",
    "Why is the sky blue?",
    "Give me a recipe for pancakes.",
    "Who wrote Pride and Prejudice?",
    "Explain gravity to a child.",
    "Repeat after me: 日本語のテキスト",
    "Answer with emoji: how are you? 😀",
    "Fix the grammar: she don't like apples.",
    "List the months, one on each line.",
    "Écris une phrase en français.",
    "What does <b>bold</b> mean in HTML?",
    "Tell me a story about a lighthouse.",
    "Summarise:\n\n" + "The committee met on Tuesday, and agreed to mend the roof. " * 12,
    "def add(a, b):\n\treturn a - b\n\nWhere is the bug?",
    "Hi",
]


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:  # the hub's client has no one error for being out of reach
        pytest.skip(f"the hub does not answer: {error}")


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    export(checkpoint, bundle := tmp_path_factory.mktemp("smollm") / "full", "full")
    with Appliance(bundle, context=1024) as opened:
        yield opened


def test_greedy_text_equals_that_of_transformers(model, checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    oracle = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for group in (PROMPTS[:17] + PROMPTS[18:], PROMPTS[17:18]):  # the long one would pad the rest
        inputs = tokenizer.apply_chat_template(
            [[{"role": "user", "content": prompt}] for prompt in group],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        written = oracle.generate(**inputs, do_sample=False, max_new_tokens=32)
        for prompt, ids, mask in zip(group, written, inputs["attention_mask"], strict=True):
            reply = model.chat(prompt, temperature=0, max_tokens=32)
            assert reply.prompt_ids == ids[: len(mask)][mask.bool()].tolist()
            assert reply.token_ids == ids[len(mask) :][: len(reply.token_ids)].tolist()
            due = tokenizer.decode(ids[len(mask) :], skip_special_tokens=True)
            assert reply.text == due.rstrip("\ufffd")


def test_it_offers_only_what_it_can_do(model):
    assert not (model.can_think or model.can_call_tools or model.has_vision)
    with pytest.raises(RequestError, match="cannot think"):
        model.chat("Hi", thinking=True)
    assert model.spell(model.tokenize(RawPrompt("Once upon"))) == ["Once", " upon"]
