"""Decodes the rows' images and cuts them into tiles, on threads, and ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.vision.cutters import Cut
from ...models.vision.vision import Vision
from ...ops.host import usable_cores
from ..readers.images.decoding import decoded
from ..readers.images.files import ImageFiles, about, split_page
from ..readers.images.pinning import UNREAD
from ..readers.images.stash import Stash, digest_of
from ..readers.records import RowError
from ..settings.input import InputSettings
from .row_images import RowImage
from .row_spec import RowSpec

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

AHEAD_BYTES = 64 << 20  # of tiles that no row has taken yet
_AHEAD_IMAGES = 32  # however small they have been so far, as the next ones may be large
_AHEAD_ROWS = 256
_MOST_THREADS = 8


class ImageUnavailable(RowError):
    """An image's file is no longer as it was when the rows were read. Another run may find it so again."""


class ImageCutter:
    """For one thread at a time. `checkpoint` gives the model, with its `vision` if it has one."""

    def __init__(self, settings: InputSettings, stash: Stash, checkpoint: Callable[[], Checkpoint]) -> None:
        self._stash, self._checkpoint, self._dpi = stash, checkpoint, settings.pdf_dpi
        self._files = ImageFiles(settings)
        self._threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "cut-images")
        self._latest: dict[RowImage, Future[Cut]] = {}  # the last row's. The plan puts rows with one image together
        self._largest = 0  # the most bytes that an image has held, as tiles or as a file. Each is taken to hold so many
        self._paged_file = lru_cache(2)(self._file)  # is read and checked once for a run of its pages

    @property
    def vision(self) -> Vision:
        checkpoint = self._checkpoint()
        if checkpoint.vision is None:
            raise RowError(f"the row has an image, which {checkpoint.name} cannot read")
        return checkpoint.vision

    def cuts(self, spec: RowSpec) -> list[Cut]:
        """One for each of the row's images. RowError names one that cannot be used."""
        return [cut.result() for cut in spec.cuts or self._start(spec)]

    def ahead(self, items: Iterable[T], spec_of: Callable[[T], RowSpec]) -> Iterator[T]:
        """The items in their order. From a row with images on, the next ones are drawn early, and their images cut."""
        waiting: deque[tuple[T, int]] = deque()  # each with the number of images that it adds
        images = 0
        for item in items:
            spec, before = spec_of(item), self._latest
            if spec.images and spec.error is None and self._checkpoint().vision:
                spec.cuts = self._start(spec)
            waiting.append((item, len(self._latest.keys() - before.keys()) if spec.cuts else 0))
            images += waiting[-1][1]
            while waiting and (not images or len(waiting) > _AHEAD_ROWS or self._is_full(images)):
                images -= waiting[0][1]
                yield waiting.popleft()[0]
        while waiting:
            yield waiting.popleft()[0]

    def thumbnail(self, image: RowImage, longest_side: int) -> "Image":
        """A small copy of the image, to show."""
        pixels = self._decoded(image, self._stash.get(image.digest), lambda *size: 72 * longest_side / max(size))
        pixels.thumbnail((longest_side, longest_side))
        return pixels

    def _is_full(self, images: int) -> bool:
        """Two always fit, so that one is cut while another is computed."""
        fitting = min(AHEAD_BYTES // self._largest, _AHEAD_IMAGES) if self._largest else 0
        return images > max(fitting, 2)

    def _start(self, spec: RowSpec) -> "list[Future[Cut]]":
        vision, earlier = self.vision, self._latest
        self._latest = {
            image: earlier.get(image) or self._threads.submit(self._cut, image, self._stash.get(image.digest), vision)
            for image in dict.fromkeys(spec.images)
        }
        return [self._latest[image] for image in spec.images]

    def _cut(self, image: RowImage, content: bytes | None, vision: Vision) -> Cut:
        cut = vision.cut(self._decoded(image, content, lambda *size: self._dpi or vision.page_dpi(*size)))
        self._largest = max(self._largest, len(content or b""), sum(tile.pixels.nbytes for tile in cut[0]))
        return cut

    def _decoded(self, image: RowImage, content: bytes | None, page_dpi: Callable[[float, float], float]) -> "Image":
        file, page = split_page(image.name)
        try:
            if content is None:
                content = (self._file if page is None else self._paged_file)(file, image.digest)
            return decoded(content, page, page_dpi)
        except RowError as error:
            raise type(error)(about(image.name, error)) from None

    def _file(self, name: str, digest: str) -> bytes:
        try:
            content = self._files.read(name)
        except RowError as error:
            raise (RowError if digest == UNREAD else ImageUnavailable)(error) from None
        if digest == UNREAD:
            raise RowError("could not be read when the rows were: go on with output.reuse")
        if digest_of(content) != digest:
            raise ImageUnavailable("has changed since the rows were read: put it back, or go on with output.reuse")
        return content
