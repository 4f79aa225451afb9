"""DocTags, the markup in which granite-docling writes a page, and the same page as Markdown.

<doctag><text><loc_60><loc_42><loc_310><loc_55>Hello</text><otsl><ched>a<nl><fcel>1<nl></otsl></doctag>
"""

import re
from collections.abc import Iterator

_CELLS = ("fcel", "ecel", "lcel", "ucel", "xcel", "ched", "rhed", "srow")  # each opens a cell of a table
_HEADINGS = {"title": "# ", **{f"section_header_level_{level}": "#" * min(level + 1, 6) + " " for level in range(7)}}
_AROUND = {  # what Markdown writes before and after an element's text
    **{name: (marks, "") for name, marks in _HEADINGS.items()},
    **dict.fromkeys(("text", "paragraph", "caption", "footnote", "page_header", "page_footer"), ("", "")),
    **dict.fromkeys(("doctag", "page_break", "group", "form", "key_value_region", "references", "smiles"), ("", "")),
    **dict.fromkeys(("picture", "chart", "otsl", "ordered_list", "unordered_list", "list_item"), ("", "")),
    **dict.fromkeys(("inline", "document_index", "reference", "handwritten_text"), ("", "")),
    "checkbox_selected": ("- [x] ", ""),
    "checkbox_unselected": ("- [ ] ", ""),
    "formula": ("$$", "$$"),
    "code": ("```\n", "\n```"),  # if it names no language
}
_TAG = re.compile(f"<(/?)({'|'.join((*_AROUND, *_CELLS, 'nl'))})>")
_NO_TEXT = re.compile(r"</?(loc|rec|key|value|link)_\d+>")  # places and links
# A listing's language and its text, which may spell tags, as HTML does.
_LISTING = re.compile(r"(?:<code>)?<_([\w+#]+)_>(.*?)(?:</code>|\Z)", re.S)
_NUMBERED = re.compile(r"\d{1,3}[.)] ")
_PICTURE_CLASS = re.compile(r"<\w+>")

# The tokenizer calls these special, and so decoding would drop them, and run a table's cells together.
TAG_TOKENS = (
    *(f"<{slash}{name}>" for name in (*_AROUND, *_CELLS, "nl") for slash in ("", "/")),
    *(f"<{slash}{name}_" for name in ("loc", "rec", "key", "value", "link") for slash in ("", "/")),
)


def writes_doctags(definition: bytes) -> bool:
    """Whether a tokenizer.json is that of such a model."""
    return b'"<doctag>"' in definition


def is_doctags(text: str) -> bool:
    return any(pattern.match(text.lstrip()) for pattern in (_TAG, _NO_TEXT, _LISTING))


def as_markdown(doctags: str) -> str:
    """All of the page's text, in the model's order. An answer that was cut off gives as much as it has."""
    blocks: list[str] = []
    table: list[list[str]] = [[]]
    lists: list[int | None] = []  # for each that is open: the last item's number, or None for bullets
    for closes, name, text in _pieces(_NO_TEXT.sub("", doctags)):
        if name in _CELLS:
            table[-1].append(text)
            continue
        if name == "nl":
            table.append([])
            continue
        blocks.append(_table(table))
        table, (before, after) = [[]], ("", "") if closes else _AROUND[name]
        if name.endswith("_list"):
            lists = lists[:-1] if closes else [*lists, 0 if name == "ordered_list" else None]
        elif name == "list_item" and not closes:
            before = _next_item(lists, text)
        elif name in ("picture", "chart"):
            text = _PICTURE_CLASS.sub("", text)
        blocks.append(text and before + text + after)
    return "\n\n".join(filter(None, [*blocks, _table(table)]))


def _pieces(doctags: str) -> Iterator[tuple[bool, str, str]]:
    """For each tag: whether it closes an element, its name, and the text that follows. A listing is fenced text."""
    for place, part in enumerate(parts := _LISTING.split(doctags)):
        if place % 3 == 0:
            pieces = ["", "text", *_TAG.split(part)]
            yield from zip(map(bool, pieces[::3]), pieces[1::3], map(str.strip, pieces[2::3]), strict=True)
        elif place % 3 == 2:
            yield False, "text", _fenced(part.strip("\n").rstrip(), language=parts[place - 1].lower())


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return code and f"{fence}{language.replace('unknown', '')}\n{code}\n{fence}"


def _next_item(lists: list[int | None], text: str) -> str:
    """What goes before an item's text. The model often copies the item's number into that."""
    indent = "    " * (len(lists) - 1)
    if _NUMBERED.match(text):
        return indent
    if not lists or lists[-1] is None:
        return f"{indent}- "
    lists[-1] += 1
    return f"{indent}{lists[-1]}. "


def _table(rows: list[list[str]]) -> str:
    """Markdown's tables have no merged cells, so the text of one stands in its first."""
    if not (rows := list(filter(None, rows))):
        return ""
    width = max(map(len, rows))
    cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in row] + [""] * (width - len(row)) for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (cells[0], ["---"] * width, *cells[1:]))
