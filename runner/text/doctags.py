"""DocTags, the markup in which granite-docling writes a page. Its tags are special tokens, which decoding drops."""

import re

# The tags of a page's elements and of a table's cells. Those that take a number, such as <loc_12>, come in pieces.
TAG = re.compile(r"</?(?!image>|global-img>|fake_token_around_image>|row_\d)[a-z][a-z_0-9]*>?")


def writes_doctags(definition: bytes) -> bool:
    """Whether a tokenizer.json is that of such a model."""
    return b'"<doctag>"' in definition
