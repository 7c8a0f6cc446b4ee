"""Packs sequences and their canvases into rows of one length, with the masks between them."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gemkiln.families.gemma import markers
from gemkiln_export.generated.tokenizer import MARKER_IDS
from gemkiln_export.starter.models import CANVAS, GLOBAL, SLIDING, TOKENIZER, WINDOW
from gemkiln_export.starter.sequences import JOB_SHARES, Cells, Sequence, draw_sequence

# Rows, a row's prompt and reply tokens, its canvas tokens, and the earlier turns to choose from.
SHORT = 8, 96, 104, (0, 0, 0, 0, 0, 0, 0, 1)
LONG = 4, 256, 104, (1, 1, 1, 2, 2, 3, 4, 6)
WAITING = 32
LAST_EMPHASIS = 0.4
# Encoding a reply is a third of the work, and the next token is the easier lesson.
WHOLE_REPLY_SHARE = 0.4
IGNORED = -100
HIDDEN = -1e9
SENTENCE_ENDS = TOKENIZER.token_to_id("."), MARKER_IDS[markers.THOUGHT_CLOSE]

Masks = dict[str, Tensor]


@dataclass(frozen=True)
class Rows:
    """Tokens as [rows, length]. `owner` numbers a row's sequences from 1, and is 0 for padding.

    `rivals` are the labels of another right reply, in each `sentence` that has not begun.
    """

    ids: Tensor
    positions: Tensor
    owner: Tensor
    labels: Tensor
    job: Tensor
    rivals: Tensor
    sentence: Tensor

    def of(self, job: str) -> Tensor:
        return self.job == [*JOB_SHARES].index(job)


@dataclass(frozen=True)
class Batch:
    text: Rows
    canvas: Rows
    text_masks: Masks
    canvas_masks: Masks
    pictures: list[Cells]


@dataclass(frozen=True)
class _Item:
    """A sequence, how much of it is encoded, and its canvas's first index and length."""

    sequence: Sequence
    encoded: int
    start: int
    length: int


def batches(random: Random, count: int, first_emphasis: float = 1) -> Iterator[Batch]:
    """Long conversations grow more frequent, since jobs are learned sooner without them.

    Stories and questions grow less so, which leaves the end to the jobs that must be exact.
    """
    waiting: dict[object, list[_Item]] = {SHORT: [], LONG: []}
    shapes = Random(0)  # the same for every worker, so that none waits for another
    for index in range(count):
        shape = LONG if shapes.random() < 0.06 + 0.34 * index / count else SHORT
        rows, text_room, canvas_room, turns = shape
        emphasis = first_emphasis + (LAST_EMPHASIS - first_emphasis) * index / count
        packed = []
        for _ in range(rows):
            while len(waiting[shape]) < WAITING:
                item = _with_canvas(random, draw_sequence(random, random.choice(turns), emphasis))
                if item.encoded <= text_room:
                    waiting[shape].append(item)
                elif shape is SHORT and item.encoded <= LONG[1]:
                    waiting[LONG].append(item)
            packed.append(_take_row(waiting[shape], text_room, canvas_room))
        yield _batch(packed, text_room)


def _with_canvas(random: Random, sequence: Sequence) -> _Item:
    if sequence.job == "read":
        whole = len(sequence.ids)
        return _Item(sequence, whole, sequence.reply_start, whole - sequence.reply_start)
    is_story = sequence.job == "story"
    is_usual = random.random() < (0.75 if is_story else 0.85)
    length = CANVAS if is_usual else random.randint(8, 2 * CANVAS)
    starts = range(sequence.reply_start, len(sequence.ids), length)
    # In the other jobs, where to stop is the hardest lesson.
    start = random.choice(starts if is_story else [*starts, starts[-1]])
    if random.random() < 0.6:  # what follows the reply's end teaches little
        length = min(length, len(sequence.ids) - start + random.randint(0, 6))
    encoded = len(sequence.ids) if random.random() < WHOLE_REPLY_SHARE else start
    return _Item(sequence, encoded, start, length)


def _take_row(waiting: list[_Item], text_room: int, canvas_room: int) -> list[_Item]:
    row = []
    for item in list(waiting):
        if item.encoded <= text_room and item.length <= canvas_room:
            text_room -= item.encoded
            canvas_room -= item.length
            row.append(item)
    waiting[:] = [item for item in waiting if not any(item is taken for taken in row)]
    return row


def _batch(packed: list[list[_Item]], text_room: int) -> Batch:
    canvas_room = max(sum(item.length for item in items) for items in packed)
    text_fields, canvas_fields = (
        np.zeros((len(Rows.__annotations__), len(packed), room), np.int64)
        for room in (text_room, canvas_room)
    )
    text_fields[3] = canvas_fields[3] = IGNORED
    counts = np.ones((len(packed), text_room), np.float32)
    starts = np.zeros((len(packed), canvas_room), np.int64)
    for row, items in enumerate(packed):
        text = canvas = slice(0, 0)
        for owner, item in enumerate(items, 1):
            sequence, job = item.sequence, [*JOB_SHARES].index(item.sequence.job)
            text = slice(text.stop, text.stop + item.encoded)
            canvas = slice(canvas.stop, canvas.stop + item.length)
            ids, rivals, sentences = _padded(sequence, item.length)
            replying = np.arange(1, len(sequence.ids) + 1)
            following = np.where(replying >= sequence.reply_start, ids[replying], IGNORED)
            following[-1] = IGNORED
            opens = sentences[replying] > sentences[replying - 1]
            text_fields[:, row, text] = _stacked(
                *(sequence.ids, sequence.positions, owner, following, job),
                *(np.where(opens, rivals[replying], following), 0),
            )[:, : item.encoded]
            counts[row, text] = sequence.counts[: item.encoded]
            own = slice(item.start, item.start + item.length)
            rivals = np.where(sentences > sentences[item.start - 1], rivals, ids)
            starts[row, canvas] = first = sequence.positions[item.start]
            canvas_fields[:, row, canvas] = _stacked(
                *(ids[own], first + np.arange(item.length), owner, ids[own], job),
                *(rivals[own], sentences[own]),
            )
    texts, canvases = Rows(*torch.from_numpy(text_fields)), Rows(*torch.from_numpy(canvas_fields))
    bias = torch.from_numpy(counts).log()[:, None]
    return Batch(
        texts,
        canvases,
        _text_masks(texts, bias),
        _canvas_masks(texts, canvases, torch.from_numpy(starts), bias),
        [cells for items in packed for item in items for cells in item.sequence.pictures],
    )


def _padded(sequence: Sequence, padding: int) -> NDArray[np.int64]:
    """Its tokens, those with the rival reply, and the number of each one's sentence."""
    start, length = sequence.reply_start, len(sequence.ids) + padding
    ids, rivals = (
        (tokens + [MARKER_IDS[markers.END_OF_TEXT]] * length)[:length]
        for tokens in (sequence.ids, sequence.ids[:start] + sequence.rival)
    )
    # What follows the last full stop belongs to the last sentence, whose length it shows.
    ends = [place for place in range(start, length) if ids[place] in SENTENCE_ENDS][:-1]
    return _stacked(ids, rivals, np.searchsorted(ends, np.arange(length)))


def _stacked(*fields: ArrayLike) -> NDArray[np.int64]:
    return np.stack(np.broadcast_arrays(*fields))


def same(queries: Tensor, keys: Tensor) -> Tensor:
    """[row, query, key]"""
    return queries[:, :, None] == keys[:, None]


def _text_masks(text: Rows, bias: Tensor) -> Masks:
    behind = text.positions[:, :, None] - text.positions[:, None]
    causal = same(text.owner, text.owner) & (behind >= 0)
    pictured = text.ids == MARKER_IDS[markers.IMAGE]
    run = (~pictured).cumsum(1)
    one_picture = same(run, run) & pictured[:, :, None] & pictured[:, None]
    seen = {GLOBAL: causal, SLIDING: causal & (behind < WINDOW)}
    return {kind: bias.where(mask | one_picture, HIDDEN)[:, None] for kind, mask in seen.items()}


def _canvas_masks(text: Rows, canvas: Rows, starts: Tensor, bias: Tensor) -> Masks:
    behind = starts[:, :, None] - text.positions[:, None]
    cached = same(canvas.owner, text.owner) & (behind > 0)
    own = torch.where(same(canvas.owner, canvas.owner), 0.0, HIDDEN)
    seen = {GLOBAL: cached, SLIDING: cached & (behind < WINDOW)}
    return {
        kind: torch.cat([bias.where(mask, HIDDEN), own], dim=2)[:, None]
        for kind, mask in seen.items()
    }
