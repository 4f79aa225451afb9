"""Files as people have them become the pixels that a viewer shows. The expected ones are computed with NumPy."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from paddlewheel.runner.readers.images.decoding import count_pages, decoded, encoded
from paddlewheel.runner.readers.records import RowError
from tests.pictures import file_of, pdf_of
from tests.towers import picture

PICTURE = picture(20, 12)
RGB = np.asarray(PICTURE)
GREY = RGB[..., 0]
KEY = "11" * 32
# EXIF's number for a picture that is stored after so many turns to the left, perhaps mirrored first.
ORIENTATIONS = [(1, 0, 0), (2, 0, 1), (3, 2, 0), (4, 2, 1), (5, 1, 1), (6, 1, 0), (7, 3, 1), (8, 3, 0)]


def pixels(content, page=None, dpi=72):
    return np.asarray(decoded(content, page, lambda *_: dpi))


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "BMP", "JPEG2000"])
def test_a_lossless_file_gives_its_pixels(format):
    assert np.array_equal(pixels(file_of(PICTURE, format, lossless=True)), RGB)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns", "mirrored"), ORIENTATIONS)
def test_a_photo_is_turned_as_its_exif_says(format, orientation, turns, mirrored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(RGB[:, ::-1] if mirrored else RGB, turns))
    assert np.array_equal(pixels(file_of(stored, format, exif=exif, lossless=True)), RGB)


def test_what_is_transparent_lies_on_white():
    alpha = RGB[..., 1:2]
    for colours in (RGB, GREY[..., None]):
        expected = np.broadcast_to(colours * (alpha / 255) + (255 - alpha), RGB.shape)
        assert np.allclose(pixels(file_of(Image.fromarray(np.dstack([colours, alpha])))), expected, 0, 1)
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 9, 8, 7])
    palette.putdata([0, 1])
    assert pixels(file_of(palette, "GIF", transparency=0)).tolist() == [[[255] * 3, [9, 8, 7]]]


@pytest.mark.parametrize(("dtype", "format"), [("u1", "PNG"), ("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF")])
def test_grey_of_8_or_16_bits_keeps_its_shades(dtype, format):
    levels = (GREY.astype(int) * (np.iinfo(dtype).max // 255)).astype(dtype)
    assert np.array_equal(pixels(file_of(Image.fromarray(levels), format)), np.dstack([GREY] * 3))


def test_floats_span_from_black_to_white():
    levels = Image.fromarray(np.array([[-1, -0.6, 1]], np.float32))
    assert pixels(file_of(levels, "TIFF"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_gives_the_inks_colours(format):
    for inks, colour in (((255, 0, 0, 0), (0, 255, 255)), ((0, 0, 0, 255), (0, 0, 0)), ((0,) * 4, (255,) * 3)):
        assert np.allclose(pixels(file_of(Image.new("CMYK", (8, 8), inks), format)), colour, 0, 2)


def test_a_tiff_has_pages_and_an_animation_has_only_its_first():
    more = {"save_all": True, "append_images": [second := picture(20, 12, 1)], "lossless": True}
    tiff, film = file_of(PICTURE, "TIFF", **more), file_of(PICTURE, "WEBP", **more)
    assert (count_pages(tiff), count_pages(film)) == (2, 1)
    assert np.array_equal(pixels(tiff, 2), second) and np.array_equal(pixels(film), RGB)
    for page, cause in ((None, "has 2 pages: name one"), (0, "from 1 to 2"), (3, "from 1 to 2")):
        with pytest.raises(RowError, match=cause):
            pixels(tiff, page)


def test_a_pdfs_pages_have_the_resolution_asked_for_and_the_same_pixels_on_many_threads():
    pdf = pdf_of([[f"Page {number}", "text"] for number in range(4)], size=(144, 72))
    alone = [pixels(pdf, page, dpi=100) for page in (1, 2, 3, 4)]
    assert count_pages(pdf) == len({it.tobytes() for it in alone}) == 4
    assert alone[0].shape == (100, 200, 3) and alone[0][0, 0].tolist() == [255] * 3 and alone[0].min() == 0
    with ThreadPoolExecutor(4) as threads:
        assert np.array_equal(list(threads.map(lambda page: pixels(pdf, page, 100), [1, 2, 3, 4] * 5)), alone * 5)
    with pytest.raises(RowError, match=r"pixels, more than the limit.*input\.pdf_dpi"):
        pixels(pdf_of([["A poster"]], size=(14400, 14400)), dpi=144)


def test_a_pdfs_page_is_turned_as_it_says_and_shows_what_was_typed_into_its_form(caplog):
    upright, turned = (pixels(pdf_of([["Title"]], page=f"/Rotate {angle}")).min(2) < 128 for angle in (0, 90))
    ink = [np.argwhere(it).mean(0) for it in (np.rot90(upright, -1), turned)]
    assert turned.shape == (300, 200) and np.allclose(*ink, 0, 2)
    field = "<< /Subtype /Widget /FT /Tx /T (name) /V (Ada) /Rect [40 40 190 90] /F 4 /DA (/Helv 20 Tf 0 g) >>"
    form = pdf_of([[""]], catalog="/AcroForm << /Fields [] /XFA [] >>", page=f"/Annots [{field}]")
    assert pixels(form)[110:160, 40:190].min() == 0 and not caplog.records


def test_a_fax_gets_square_pixels():
    lines = PICTURE.convert("1")
    fax, scan = (pixels(file_of(lines, "TIFF", compression="group4", dpi=(204, down))) for down in (98, 196))
    assert np.array_equal(scan[..., 0] > 0, lines) and np.array_equal(fax, scan.repeat(2, axis=0))


def test_an_image_from_python_is_treated_as_its_file_is():
    image = Image.fromarray(np.dstack([RGB, GREY]))
    assert np.array_equal(pixels(encoded(image)), pixels(file_of(image)))


def png_claiming(side):
    whole, header = file_of(PICTURE), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "unknown kind"),
        (file_of(PICTURE)[:-200], "is damaged"),
        (file_of(PICTURE, "JPEG")[:-60], "is damaged"),
        (file_of(PICTURE, "JPEG")[:20], "is damaged"),
        (pdf_of([["a"]])[:100], "is damaged"),
        (
            pdf_of([["a"]], trailer=f"/Encrypt << /Filter /Standard /V 1 /R 2 /O <{KEY}> /U <{KEY}> /P -4 >>"),
            "password",
        ),
        (pdf_of([["a"]], trailer="/Encrypt << /Filter /Adobe.PubSec >>"), "locked by a certificate"),
        (pdf_of([["Please wait"]], catalog="/NeedsRendering true /AcroForm << /XFA [] >>"), "dynamic XFA form"),
        (png_claiming(10_000), "10,000 × 10,000 pixels, more than the limit"),
        (png_claiming(100_000), "more pixels than the limit"),
        (file_of(PICTURE, "EPS"), "cannot be read as an image"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(50), "is video"),
        (b"RIFF\0\0\0\0WAVEfmt " + bytes(50), "is audio"),
    ],
    ids=range(14),
)
def test_what_is_no_usable_image_is_refused_with_the_cause(content, cause):
    with pytest.raises(RowError, match=cause):
        pixels(content)
