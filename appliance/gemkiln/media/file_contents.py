"""What a file will become and cost, from its headers alone, and then its text or its pictures."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from gemkiln.bundle.model import VisionModel
from gemkiln.errors import RequestError
from gemkiln.media.attachments import Attachment, GivenFile, View
from gemkiln.media.bitmaps import Bitmap, resizing_memory
from gemkiln.media.image_files import Page, open_pages
from gemkiln.media.image_grid import measure_picture, picture_of
from gemkiln.media.sources import UnusableError, explained, opened
from gemkiln.media.strips import Box, Size, shrinks_past_reading, strip_boxes
from gemkiln.media.text_files import text_cost
from gemkiln.media.work import Work

# A larger picture is decoded at a fraction of its size, where its format allows. That fraction is
# still so many times the size at which the model sees it.
EXACT_PIXELS, REDUCING_GAP = 16_000_000, 2


@dataclass(frozen=True)
class Sizing:
    """`budget` is a picture's soft tokens. With a `total`, long pictures are cut into strips."""

    vision: VisionModel
    budget: int
    total: int | None

    def views(self, page: int, size: Size) -> list[tuple[Box, View]]:
        """Without pixels."""
        boxes = strip_boxes(size, self.budget, self.total or 0, self.cell)
        part = boxes[0][2], boxes[0][3]
        picture = measure_picture(part, self.budget, self.vision)
        too_small = shrinks_past_reading(part, picture.grid.size, size)
        view = View(page=page, strip=0, source_size=size, too_small=too_small, _picture=picture)
        return [(box, replace(view, strip=n)) for n, box in enumerate(boxes, len(boxes) > 1)]

    @property
    def cell(self) -> int:
        return self.vision.patch_size * self.vision.pool_size


@dataclass(frozen=True)
class Contents:
    """`views`, or else a text of at most `characters`, where headers can tell.

    Reading it takes `memory` bytes for a while.
    """

    file: GivenFile
    number: int
    memory: int = 0
    characters: int | None = 0
    views: tuple[View, ...] = ()
    sizing: Sizing | None = None

    @property
    def label(self) -> str:
        return self.file.label(self.number)

    @property
    def undrawn_bytes(self) -> int:
        """Of the pixels that are still to be made."""
        return sum(3 * v.size[0] * v.size[1] for v in self.views if not v._picture.pixels.size)

    def drawn(self, wanted: Collection[int], work: Work) -> list[View]:
        """The views, with pixels in those whose indices are wanted. No other page is decoded."""
        views, source = list(self.views), self.file.source
        by_page: dict[int, list[int]] = {}
        for index in sorted(wanted):
            if not views[index]._picture.pixels.size:
                by_page.setdefault(views[index].page, []).append(index)
        if isinstance(source, Attachment):
            for index in (index for indices in by_page.values() for index in indices):
                image = Bitmap(source.views[index].image)
                resized = image.resized((0, 0, *image.size), views[index].size, work)
                picture = picture_of(resized, views[index]._picture.grid)
                views[index] = replace(views[index], _picture=picture)
        elif by_page:
            with explained(self.label), open_pages(source, work) as pages:
                for number, indices in by_page.items():
                    work.pause()
                    for index, view in self._page(pages[number - 1], number, indices, work):
                        views[index] = view
        return views

    def _page(
        self, page: Page, number: int, indices: list[int], work: Work
    ) -> Iterator[tuple[int, View]]:
        assert self.sizing
        bitmap = page.decode(_reduction(page, self.sizing))
        # A picture that its EXIF turns has its sides exchanged, and the same number of tokens.
        upright = self.sizing.views(number, bitmap.size)
        if sorted(bitmap.size) != sorted(self.views[indices[0]].source_size):
            raise UnusableError("it is not of the size that its header gave. Save it again")
        for index in indices:
            box, view = upright[max(self.views[index].strip - 1, 0)]
            picture = picture_of(bitmap.resized(box, view.size, work), view._picture.grid)
            yield index, replace(view, _picture=picture)


def contents_of(file: GivenFile, number: int, sizing: Sizing | None, work: Work) -> Contents:
    """`sizing` is None for a model without a vision tower."""
    file, label = file.rereadable(number), file.label(number)
    source = file.source
    if isinstance(source, Attachment) and source.text is not None:
        return Contents(file, number, characters=len(source.text))
    if file.is_text(number):
        with explained(label), opened(file.path_or_bytes) as handle:
            characters, memory = text_cost(handle)
        return Contents(file, number, memory, characters)
    if sizing is None:
        raise RequestError(
            f"This model has no vision tower, so it cannot see {label}. "
            "Send text alone, or use a model that reads pictures.",
            code="no_vision",
        )
    sizing = replace(sizing, budget=file.budget or sizing.budget)
    views: list[View] = []
    memory = 0
    if isinstance(source, Attachment):
        for view in source.views:
            if view._picture.grid.cell != sizing.cell:  # another model attached it
                picture = measure_picture(view.size, sizing.budget, sizing.vision)
                needed = 4 * view._picture.pixels.size + resizing_memory(
                    view.size, picture.grid.size
                )
                view, memory = replace(view, _picture=picture), max(memory, needed)
            views.append(view)
        return Contents(file, number, memory, views=tuple(views))
    with explained(label), open_pages(source, work, reserving_for=label) as pages:
        for page_number, page in enumerate(pages, 1):
            (box, view), *_ = parts = sizing.views(page_number, page.size)
            by = _reduction(page, sizing)
            part = -(-box[2] // by), -(-box[3] // by)
            memory = max(memory, page.memory(by) + resizing_memory(part, view.size))
            views += (view for _, view in parts)
    return Contents(file, number, memory, views=tuple(views), sizing=sizing)


def _reduction(page: Page, sizing: Sizing) -> int:
    if page.size[0] * page.size[1] <= EXACT_PIXELS:
        return 1
    box, view = sizing.views(1, page.size)[0]
    most = min(box[2] / view.size[0], box[3] / view.size[1]) / REDUCING_GAP
    return max(by for by in page.reductions if by <= max(most, 1))
