"""Turns a job into one training sequence: a setting, earlier turns, the request and its reply.

A long stretch is trained as a short one that stands for it. Its tokens keep far-apart positions,
and each counts several times in attention. That is how 16 tokens teach pictures of up to 1,120.
"""

import math
from dataclasses import dataclass, replace
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gemkiln.chat.prompt.template import compile_template
from gemkiln.families.gemma import markers
from gemkiln.media.image_grid import size_image
from gemkiln.options import IMAGE_BUDGETS
from gemkiln_export.generated.tokenizer import MARKER_IDS, TEMPLATE
from gemkiln_export.starter import babble
from gemkiln_export.starter.jobs import Exchange, Message, draw_exchange, tool
from gemkiln_export.starter.models import PATCH, POOL, TOKENIZER, WINDOW

JOB_SHARES = {
    **{"story": 30, "read": 14, "greeting": 2, "count": 14, "sort": 11, "spell": 11},
    **{"colour": 4, "tool call": 4, "tool result": 5, "other": 5},
}
SLOW_TO_LEARN = ("story", "read")
# An earlier turn is finished, and is part of a chat.
AS_EARLIER_TURN = {"tool call": "tool result", "read": "story"}
SAMPLED_CELLS = 16
CELL = PATCH * POOL

_template = compile_template(TEMPLATE)


@dataclass(frozen=True)
class Cells:
    """Some soft tokens of a picture: their patches, and the (x, y) of each."""

    patches: NDArray[np.float32]
    places: NDArray[np.int64]


@dataclass(frozen=True)
class Sequence:
    """`counts` is how many tokens each stands for. `rival` is a reply that is as right."""

    job: str
    ids: list[int]
    positions: list[int]
    counts: list[float]
    reply_start: int
    pictures: list[Cells]
    rival: list[int]


def written_reply(exchange: Exchange, *, thinking: bool) -> str:
    """The reply as the model writes it. Like DiffusionGemma, it opens with a thought, if empty."""
    opening = markers.THOUGHT_OPEN + markers.MARKERS.thought_label
    thought = f"{opening}{exchange.thought if thinking else ''}{markers.THOUGHT_CLOSE}"
    if exchange.messages[-1]["role"] == "tool":
        thought = f"{exchange.thought}{markers.THOUGHT_CLOSE}" if thinking else ""
    if exchange.call is None:
        return f"{thought}{exchange.text}{markers.TURN_CLOSE}"
    [(name, value)] = exchange.call["arguments"].items()
    call = f"call:{exchange.call['name']}{{{name}:{markers.QUOTE}{value}{markers.QUOTE}}}"
    return thought + markers.CALL_OPEN + call + markers.CALL_CLOSE + markers.RESULT_OPEN


def draw_sequence(random: Random, earlier_turns: int, emphasis: float) -> Sequence:
    """`emphasis` multiplies the shares of the jobs that are slow to learn."""
    shares = [n * (emphasis if job in SLOW_TO_LEARN else 1) for job, n in JOB_SHARES.items()]
    *before, job = random.choices([*JOB_SHARES], shares, k=earlier_turns + 1)
    exchange = draw_exchange(random, job, held_out=False)
    messages: list[Message] = []
    if random.random() < 0.06:
        messages.append(
            {"role": "system", "content": babble.sentence(random, random.randint(2, 8))}
        )
    for earlier in before * (job != "read"):
        turn = draw_exchange(random, AS_EARLIER_TURN.get(earlier, earlier), held_out=False)
        messages += turn.as_history()
    messages += exchange.messages
    thinking = job != "read" and random.random() < 0.25
    prompt = _template.render(
        messages=messages,
        tools=_offered_tools(random, exchange),
        enable_thinking=thinking,
        add_generation_prompt=True,
        bos_token=markers.START_OF_TEXT,
    )
    reply, rival = (
        TOKENIZER.encode(written_reply(replace(exchange, text=text), thinking=thinking)).ids
        for text in (exchange.text, exchange.rival or exchange.text)
    )
    return _laid_out(random, job, TOKENIZER.encode(prompt).ids, reply, rival, pictures_in(messages))


def pictures_in(messages: list[Message]) -> list[Image.Image]:
    return [
        part["image"]
        for message in messages
        if isinstance(message["content"], list)
        for part in message["content"]
        if part["type"] == "image"
    ]


def _offered_tools(random: Random, exchange: Exchange) -> list[Message]:
    tools = list(exchange.tools)
    if tools and random.random() < 0.15:
        tools.insert(
            random.randint(0, 1), tool(f"{babble.word(random, 3, 4)}_{babble.word(random)}")
        )
    if not tools and "weather" not in str(exchange.messages).lower() and random.random() < 0.08:
        tools.append(tool())
    return tools


def _laid_out(
    random: Random,
    job: str,
    prompt: list[int],
    reply: list[int],
    rival: list[int],
    images: list[Image.Image],
) -> Sequence:
    # Each token with the distance from the one before, and its count.
    tokens: list[tuple[int, int, float]] = []
    pictures: list[Cells] = []
    old, repeats = _old_turns(random, prompt)
    for index, token in enumerate(prompt + reply):
        count = repeats if index in old else 1
        if token != MARKER_IDS[markers.IMAGE]:
            gap = WINDOW + round(repeats * len(old)) if old and index == old.stop else 1
            tokens.append((token, gap, count))
            continue
        cells, chosen, total = _sample_cells(random, images[len(pictures)])
        pictures.append(cells)
        *gaps, last = np.diff([-1, *chosen, total]).tolist()
        tokens.append((MARKER_IDS[markers.IMAGE_OPEN], 1, count))
        tokens += [(token, gap, count * total / len(chosen)) for gap in gaps]
        tokens.append((MARKER_IDS[markers.IMAGE_CLOSE], last, count))
    ids, gaps, counts = map(list, zip(*tokens, strict=True))
    positions = (np.cumsum(gaps) - 1).tolist()
    return Sequence(job, ids, positions, counts, len(ids) - len(reply), pictures, rival)


def _old_turns(random: Random, prompt: list[int]) -> tuple[range, float]:
    """Now and then, the earliest turns stand for a conversation many times as long."""
    opening = [MARKER_IDS[markers.TURN_OPEN], TOKENIZER.token_to_id("user")]
    starts = [index for index in range(len(prompt)) if prompt[index : index + 2] == opening]
    if len(starts) < 2 or random.random() < 0.5:
        return range(0), 1
    return range(starts[0], random.choice(starts[1:3])), math.exp(random.uniform(0, 4))


def _sample_cells(random: Random, image: Image.Image) -> tuple[Cells, list[int], int]:
    """One cell from each of some equal runs, the cells' numbers, and how many there are in all."""
    grid = size_image(*image.size, random.choice(IMAGE_BUDGETS), CELL)
    edges = np.linspace(0, grid.tokens, SAMPLED_CELLS + 1).astype(int).tolist()
    chosen = [random.randrange(*edges[run : run + 2]) for run in range(SAMPLED_CELLS)]
    corners = np.array([(cell % grid.columns, cell // grid.columns) for cell in chosen])
    boxes = np.hstack([corners, corners + 1]) * (image.size * 2) / ((grid.columns, grid.rows) * 2)
    pixels = np.stack(
        [np.asarray(image.resize((CELL, CELL), box=tuple(b))) for b in boxes.tolist()]
    )
    patches = pixels.reshape(-1, POOL, PATCH, POOL, PATCH, 3).swapaxes(2, 3)
    within = np.array([(x, y) for y in range(POOL) for x in range(POOL)])
    places = (corners[:, None] * POOL + within).reshape(-1, 2)
    cells = Cells(patches.reshape(len(places), -1) / np.float32(255), places)
    return cells, chosen, grid.tokens
