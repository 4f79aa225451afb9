"""Small copies of a row's images, which lie within the page, so that it can be sent on by itself."""

import base64
import io
from contextlib import suppress

from ...prompts.cutting import ImageCutter
from ...prompts.row_spec import RowSpec
from ...readers.records import RowError

_SIDE = 320  # pixels: twice what the page shows, for dense screens
_MOST = 4  # of one row


def thumbnails(spec: RowSpec, cutter: ImageCutter) -> list[str]:
    """Each as a data URL. An image that cannot be read has none."""
    urls = []
    for image in spec.images[:_MOST]:
        with suppress(RowError):
            cutter.thumbnail(image, _SIDE).save(file := io.BytesIO(), "JPEG", comment=b"")
            urls.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return urls
