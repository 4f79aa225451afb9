"""Turns a file's bytes into the pixels that a viewer would show: upright, in 8-bit RGB, and on white.

Each RowError's text goes on from the image's name.
"""

import io
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import filetype
import numpy as np

from ..records import RowError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 89_000_000  # Pillow's own limit, beyond which it suspects a file that is small only while it is packed

PageDpi = Callable[[float, float], float]  # the resolution for a page of this width and height, in points

# Pillow knows more, but EPS runs a program, and the rare decoders are the least tested.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "JPEG2000", "PPM")
_POINTS_PER_INCH = 72
_SUBFILE_TYPE, _IS_PREVIEW = 254, 1  # a TIFF tag, and its bit for a smaller copy of another page
_ORIENTATION = 0x0112  # an EXIF tag
_UPRIGHTING = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_DYNAMIC_FORM = 2  # pdfium's FORMTYPE_XFA_FULL
_PDFIUM = threading.Lock()  # it is not thread-safe, even for different documents


def is_pdf(content: bytes) -> bool:
    """Readers allow a little junk before a PDF's header."""
    return b"%PDF-" in content[:1024] and not filetype.is_image(content)


def count_pages(content: bytes) -> int:
    """Of a PDF or a TIFF. Any other image has one, even if it is animated."""
    with _faults(content):
        if not is_pdf(content):
            return len(_frames(_opened(content)))
        with _document(content) as document:
            return len(document)


def decoded(content: bytes, page: int | None, page_dpi: PageDpi) -> "Image":
    """The image, or that page of it, counted from 1."""
    with _faults(content):
        if is_pdf(content):
            return _rendered(content, page, page_dpi)
        image = _opened(content)
        frames = _frames(image)
        image.seek(frames[_page_index(page, len(frames))])
        return _as_seen(image)


def encoded(image: "Image") -> bytes:
    """A file with the pixels of an image from Python, uncompressed."""
    file = io.BytesIO()
    with _faults(None):
        _as_seen(image).save(file, "PPM")
    return file.getvalue()


def _opened(content: bytes) -> "Image":
    """Only its header is read yet."""
    from PIL import Image

    return Image.open(io.BytesIO(content), formats=_FORMATS)


def _frames(image: Any) -> list[int]:
    """The frame of each page."""
    if image.format != "TIFF":
        return [0]
    pages = []
    for frame in range(image.n_frames):
        image.seek(frame)
        if not image.tag_v2.get(_SUBFILE_TYPE, 0) & _IS_PREVIEW:
            pages.append(frame)
    return pages or [0]


def _page_index(page: int | None, count: int) -> int:
    if page is None and count > 1:
        raise RowError(f"has {count:,} pages: name one, as in FILE#1, or give the file as input.path, for all")
    if page is not None and not 1 <= page <= count:
        raise RowError(f"does not exist: the file's pages go from 1 to {count:,}")
    return (page or 1) - 1


def _as_seen(image: "Image") -> "Image":
    from PIL import Image

    _refuse_size(image.width, image.height, "shrink it")
    image.load()  # which turns a TIFF by itself
    # Pillow's own `exif_transpose` writes all the EXIF data again, and fails on a flaw in any other tag.
    if (orientation := image.getexif().get(_ORIENTATION)) in _UPRIGHTING:
        image = image.transpose(Image.Transpose[_UPRIGHTING[orientation]])
    across, down = map(float, image.info.get("dpi") or (0, 0)) if image.mode == "1" else (0, 0)
    if 1.9 * down < across < 2.2 * down:  # a fax's pixels are twice as high as they are wide
        image = image.resize((image.width, 2 * image.height))
    if image.mode.startswith(("I", "F")):  # Pillow would clip such levels to 255, and leave a white picture
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(levels: np.ndarray) -> np.ndarray:
    """Sixteen bits span 0 to 65,535. Wider numbers have no agreed white, so the darkest and lightest are the ends."""
    if levels.dtype.itemsize == 2:
        return ((levels.astype(np.uint32) + 128) // 257).astype(np.uint8)
    levels = np.nan_to_num(levels.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(np.rint((levels - levels.min()) * 255 / (np.ptp(levels) or 1)), np.uint8)


def _rendered(content: bytes, number: int | None, page_dpi: PageDpi) -> "Image":
    with _document(content) as document:
        if document.get_formtype() == _DYNAMIC_FORM:  # its pages only say that another viewer is needed
            raise RowError("is a dynamic XFA form, which only Adobe's viewers draw: print it to a new PDF")
        document.init_forms()  # or what was typed into a form is not drawn
        page = document[_page_index(number, len(document))]
        width, height = page.get_size()
        scale = page_dpi(width, height) / _POINTS_PER_INCH
        _refuse_size(round(width * scale), round(height * scale), "lower input.pdf_dpi")
        with closing(page.render(scale=scale)) as bitmap:
            image: Image = bitmap.to_pil().convert("RGB")  # a copy, which outlives the bitmap
    return image


@contextmanager
def _document(content: bytes) -> Iterator[Any]:
    """Closing a document closes its pages, so no finalizer calls pdfium outside the lock."""
    import pypdfium2

    logging.getLogger("pypdfium2").setLevel(logging.ERROR)  # for each page of a static XFA form, it urges a rebuild
    with _PDFIUM, closing(pypdfium2.PdfDocument(content)) as document:
        yield document


def _refuse_size(width: int, height: int, cure: str) -> None:
    if width * height > MAX_PIXELS:
        raise RowError(f"has {width:,} × {height:,} pixels, more than the limit of {MAX_PIXELS:,}: {cure}")


@contextmanager
def _faults(content: bytes | None) -> Iterator[None]:
    """Turn whatever a decoder raises into a RowError. On damaged bytes they raise errors of many kinds."""
    from PIL import Image

    try:
        yield
    except (RowError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RowError(f"has more pixels than the limit of {MAX_PIXELS:,}: shrink it") from None
    except Image.UnidentifiedImageError:
        raise RowError(_why_no_image(content or b"")) from None
    except Exception as error:
        if "password" in str(error):
            raise RowError("is locked with a password: save a copy without one") from None
        if "security scheme" in str(error):
            raise RowError("is locked by a certificate or by rights management: save a copy that is not") from None
        raise RowError(f"is damaged: {error}") from None


def _why_no_image(content: bytes) -> str:
    if not content:
        return "is empty"
    mime = filetype.guess_mime(content) or ""
    medium, _, kind = mime.partition("/")
    if medium in ("video", "audio"):
        return f"is {medium} ({mime}), and only still images are read"
    if kind.upper() in _FORMATS:
        return "is damaged: its header cannot be read"
    return f"is {mime or 'of an unknown kind'}, which cannot be read as an image: save it as PNG or JPEG"
