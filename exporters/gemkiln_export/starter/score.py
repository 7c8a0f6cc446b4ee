"""Scores the starter on held-out prompts, in gemkiln and transformers, by exact replies."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import AutoTokenizer, DiffusionGemmaForBlockDiffusion, Gemma4ImageProcessorPil

from gemkiln import IMAGE_BUDGETS, Appliance
from gemkiln.families.gemma import markers
from gemkiln_export.starter.jobs import JOBS, Exchange, draw_exchange
from gemkiln_export.starter.sequences import pictures_in, written_reply

# Rows beside the jobs, each a mixture of all of them.
THINKING, LATER_TURN = "any, thinking", "any, third turn"
ROWS = (*JOBS, THINKING, LATER_TURN)
LONGEST_REPLY = 160


@dataclass(frozen=True)
class Case:
    exchange: Exchange
    thinking: bool
    image_tokens: int
    seed: int


@dataclass(frozen=True)
class Mark:
    """`steps` is over all of a reply's canvases, and `text` is without its markers."""

    right: bool
    steps: int
    canvases: int
    text: str
    settled: bool


Engine = Callable[[Case], Mark]


def held_out_cases(row: str, count: int) -> list[Case]:
    random, cases = Random(f"held out {row}"), []
    for number in range(count):
        job = row if row in JOBS else [*JOBS][number % len(JOBS)]
        exchange = draw_exchange(random, job, held_out=True)
        for _ in range(2 * (row == LATER_TURN)):
            earlier = draw_exchange(
                random, random.choice([*JOBS]).replace("call", "result"), held_out=True
            )
            exchange.messages[:0] = earlier.as_history()
        budget = IMAGE_BUDGETS[number % len(IMAGE_BUDGETS)]
        cases.append(Case(exchange, row == THINKING, budget, number))
    return cases


def in_gemkiln(appliance: Appliance, **options: Any) -> Engine:
    def mark(case: Case) -> Mark:
        exchange = case.exchange
        reply = appliance.chat(
            exchange.messages,
            tools=exchange.tools,
            thinking=case.thinking,
            image_tokens=case.image_tokens,
            max_tokens=LONGEST_REPLY,
            seed=case.seed,
            **options,
        )
        calls = [call["function"] for call in reply.tool_calls]
        expected = (
            exchange.thought * case.thinking,
            exchange.text,
            [exchange.call] if exchange.call else [],
        )
        right = (reply.thinking, reply.text, calls) == expected and reply.finish_reason != "length"
        canvases = reply.stats.canvases
        settled = all(canvas.settled for canvas in canvases)
        return Mark(right, reply.stats.steps, len(canvases), reply.text, settled)

    return mark


def in_transformers(checkpoint: Path) -> Engine:
    """With transformers' own template rendering, image processor and `generate`."""
    model: Any = DiffusionGemmaForBlockDiffusion.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
    # Each canvas's steps. The encoder runs once before each.
    steps: list[int] = []
    model.model.encoder.register_forward_hook(lambda *_: steps.append(0))
    model.lm_head.register_forward_hook(lambda *_: steps.append(steps.pop() + 1))

    def mark(case: Case) -> Mark:
        inputs = _inputs(tokenizer, model.config, case)
        steps.clear()
        torch.manual_seed(case.seed)
        sequences = model.generate(**inputs, max_new_tokens=LONGEST_REPLY).sequences
        written = sequences[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(written[written != model.generation_config.pad_token_id])
        right = text == written_reply(case.exchange, thinking=case.thinking)
        answer = text.split(markers.THOUGHT_CLOSE)[-1].removesuffix(markers.TURN_CLOSE)
        settled = max(steps) < model.generation_config.max_denoising_steps
        return Mark(right, sum(steps), len(written) // model.config.canvas_length, answer, settled)

    return mark


def _inputs(tokenizer: Any, config: Any, case: Case) -> dict[str, Any]:
    messages, inputs = case.exchange.messages, {}
    text = tokenizer.apply_chat_template(
        messages,
        tools=case.exchange.tools or None,
        enable_thinking=case.thinking,
        add_generation_prompt=True,
        tokenize=False,
    )
    if images := pictures_in(messages):
        inputs = dict(
            Gemma4ImageProcessorPil(max_soft_tokens=case.image_tokens)(images, return_tensors="pt")
        )
        counts, (text, *rests) = inputs.pop("num_soft_tokens_per_image"), text.split(markers.IMAGE)
        for count, rest in zip(counts, rests, strict=True):
            text += markers.IMAGE_OPEN + markers.IMAGE * int(count) + markers.IMAGE_CLOSE + rest
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).long()}
