import pytest

from paddlewheel.runner.text.doctags import as_markdown, is_doctags

BOX = "<loc_1><loc_22><loc_333><loc_4>"
PAGE = f"""<doctag><page_header>{BOX}Draft</page_header>
<section_header_level_1>{BOX}Fees</section_header_level_1>
<text>{BOX}If a <b> c, then <i>pay</i>.</text>
<ordered_list><list_item>{BOX}Moor</list_item><unordered_list><list_item>{BOX}gently</list_item></unordered_list>
<list_item>{BOX}Pay</list_item></ordered_list>
<otsl>{BOX}<ched>Boat<lcel><nl><fcel>a|b<fcel>12<nl><ecel><fcel>3<nl><caption>{BOX}Table 1</caption></otsl>
<picture>{BOX}<bar_chart><caption>{BOX}Figure 1</caption></picture>
<code>{BOX}<_Python_>if a:
    b()</code><formula>{BOX}x^2</formula></doctag>"""
TABLE = "| Boat |  |\n| --- | --- |\n| a\\|b | 12 |\n|  | 3 |"


def test_a_page_becomes_markdown_with_all_of_its_text():
    assert as_markdown(PAGE).split("\n\n") == [
        *("Draft", "## Fees", "If a <b> c, then <i>pay</i>.", "1. Moor", "    - gently", "2. Pay", TABLE, "Table 1"),
        *("Figure 1", "```python\nif a:\n    b()\n```", "$$x^2$$"),
    ]


@pytest.mark.parametrize(
    ("doctags", "markdown"),
    [
        (f"<code>{BOX}<_C++_>#include <vector>\n</code>", "```c++\n#include <vector>\n```"),
        ("<code><_unknown_>  <title>A</title>\n<form></code>", "```\n  <title>A</title>\n<form>\n```"),
        ("<code><_unknown_>```sh", "````\n```sh\n````"),
        ("<unordered_list><list_item>3. Moor</list_item><list_item>3.5 m</list_item>", "3. Moor\n\n- 3.5 m"),
        ("<inline><text>a</text></inline><document_index><fcel>b<nl></document_index>", "a\n\n| b |\n| --- |"),
    ],
)
def test_listings_stay_whole_and_no_tag_or_second_marker_is_left(doctags, markdown):
    assert as_markdown(doctags) == markdown


def test_a_page_that_is_cut_off_keeps_what_it_has():
    assert as_markdown(PAGE.partition("<nl><caption>")[0]).endswith(TABLE)
    assert as_markdown(PAGE.partition(" c, then")[0]).endswith("If a <b>")


def test_another_answer_is_not_taken_for_a_page():
    assert is_doctags(f" {PAGE}") and not is_doctags('{"tag": "<text>"}')
