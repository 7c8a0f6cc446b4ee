"""Packs segments into the backbone's row data. All masking rules are here."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.contract import NO_PAGE, Passage, RowKind
from gemkiln.bundle.model import LayerKind, TextModel
from gemkiln.cache.recurrent import RecurrentState
from gemkiln.cache.sequence import SequenceState
from gemkiln.runner.segments import CanvasPass, Chunk, Rows

RowData = dict[str, NDArray[np.int32]]


def pack_rows(segments: Sequence[Rows], text: TextModel) -> RowData:
    parts = [
        _rows(segment, sequence, first_row, text)
        for sequence, (segment, first_row) in enumerate(
            zip(segments, first_rows(segments), strict=True)
        )
    ]
    packed = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    for kind in text.kinds:
        packed[contract.page_table(kind)] = stack_tables([s.sequence for s in segments], kind)
    if text.delta_net:
        packed["passages"] = np.array([*map(_passage, segments, first_rows(segments))], np.int32)
    return packed


def _passage(chunk: Rows, first_row: int) -> Passage:
    state = chunk.sequence.parts[contract.RECURRENT]
    assert isinstance(chunk, Chunk)
    assert isinstance(state, RecurrentState)
    return state.passage(chunk.start, first_row, len(chunk.ids), is_round=chunk.is_round)


def stack_tables(sequences: Sequence[SequenceState], kind: str) -> NDArray[np.int32]:
    listed = [sequence.pages(kind) for sequence in sequences]
    slots = max(map(len, listed))
    return np.array([pages + [NO_PAGE] * (slots - len(pages)) for pages in listed], np.int32)


def first_rows(segments: Sequence[Rows]) -> list[int]:
    return [int(row) for row in np.cumsum([0, *(len(s.ids) for s in segments[:-1])])]


def _rows(segment: Rows, sequence: int, first_row: int, text: TextModel) -> RowData:
    count = len(segment.ids)
    is_canvas = isinstance(segment, CanvasPass)
    rows = {
        "token_ids": segment.ids,
        "row_kinds": np.full(count, RowKind.CANVAS if is_canvas else RowKind.TEXT, np.int32),
        "positions": np.arange(segment.start, segment.start + count, dtype=np.int32),
        "sequences": np.full(count, sequence, np.int32),
        "writes": np.full(count, not is_canvas, np.int32),
    }
    if isinstance(segment, Chunk):
        if segment.last_only:
            rows["writes"][:-1] = contract.WRITES_ONLY
        for span in segment.images:
            rows["row_kinds"][span.start - segment.start : span.end - segment.start] = RowKind.IMAGE
    for kind in text.kinds:
        rows[contract.visible(kind)] = (
            _seen_by_chunk(segment, kind, text)
            if isinstance(segment, Chunk)
            else _seen_by_canvas(segment, first_row, kind, text)
        )
    return rows


def _reach(kind: LayerKind, text: TextModel) -> int:
    """How many earlier positions a row sees."""
    return text.window - 1 if kind == "sliding" else np.iinfo(np.int32).max


def _seen_by_chunk(chunk: Chunk, kind: LayerKind, text: TextModel) -> NDArray[np.int32]:
    positions = np.arange(chunk.start, chunk.start + len(chunk.ids))
    seen = np.zeros((len(positions), 4), np.int32)
    seen[:, 0] = np.maximum(positions - _reach(kind, text), 0)
    seen[:, 1] = positions + 1
    causal = not text.bidirectional_images or (text.windowed_images and kind == "global")
    for span in () if causal else chunk.images:
        picture = seen[span.start - chunk.start : span.end - chunk.start]
        picture[:, 1] = span.end
        if not text.windowed_images:
            picture[:, 0] = np.minimum(picture[:, 0], span.start)
    return seen


def _seen_by_canvas(
    canvas: CanvasPass, first_row: int, kind: LayerKind, text: TextModel
) -> NDArray[np.int32]:
    """Every position sees the cache as the first one does, and the whole canvas."""
    count = len(canvas.ids)
    seen = [max(canvas.start - _reach(kind, text), 0), canvas.start, first_row, first_row + count]
    return np.tile(np.array(seen, np.int32), (count, 1))
