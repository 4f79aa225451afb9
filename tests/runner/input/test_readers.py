import csv
import datetime
import gzip
import io
import json
import random
import sys
import tempfile
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest
from loguru import logger

from paddlewheel.ops import SetupError
from paddlewheel.runner.input.cells import Dialect
from paddlewheel.runner.input.readers import read_records
from paddlewheel.runner.input.records import MAX_NESTING, MAX_ROW_BYTES, shown
from paddlewheel.runner.input.rows import Rows
from paddlewheel.runner.input.settings import InputSettings

TABLE = [
    {"id": "007", "question": "What is 2, plus 2; or 3?", "note": "NA"},
    {"id": "b", "question": 'Où est "le" café?\nIci\u2028là', "note": "1.10"},
    {"id": "c", "question": "{braces}\tand a tab", "note": ""},
]


def delimited(separator=",", header=None, **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **options)
    writer.writerows([header or list(TABLE[0]), *(row.values() for row in TABLE)])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE)
SAVED = {
    "clean.jsonl": LINES,
    "mark.jsonl": "\ufeff" + LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "unended.jsonl": LINES.rstrip(),
    "array.jsonl": json.dumps(TABLE, indent=1),
    "lines.json": LINES,
    "compact.json": json.dumps(TABLE),
    "pretty.json": "\ufeff" + json.dumps(TABLE, indent=2).replace("\n", "\r\n"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in TABLE),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in TABLE),
    "wrapped.jsonl": LINES.replace(', "note"', ',\n "note"'),
    "joined.json": "".join(f"\ufeff{json.dumps([row])}\n" for row in TABLE),
    "clean.csv": delimited(),
    "EXCEL.CSV": "\ufeff" + delimited().replace("\n", "\r\n"),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "semicolons.csv": delimited(";"),
    "hint.csv": "sep=;\n" + delimited(";"),
    "title.csv": "Survey, spring,\n,,\n" + delimited(),
    "blank.csv": "\n" + delimited().replace("\nb,", "\n,,\n\nb,") + ",,\n",
    "case.csv": delimited(header=[" ID", "Question ", " note "]),
    "spare.csv": delimited(header=[*TABLE[0], "", ""]),
    "details.csv": "Exported,today,noon\n\n" + delimited(),
    "joined.csv": delimited().replace("\nc,", "\n\ufeffid,question,note\nc,"),
    "fenced.csv": f"```csv\n{delimited()}```\n",
    "clean.tsv": delimited("\t"),
    "tabs.csv": delimited("\t"),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "table.csv.gz": gzip.compress(delimited().encode()),
    "table.parquet": parquet(TABLE),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **keys):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = InputSettings(**{"path": str(path)} | keys)
        with tempfile.TemporaryFile() as spool:
            return list(Rows(read_records(settings), settings, 1, spool))

    return read


@pytest.fixture
def warnings():
    lines = []
    sink = logger.add(lambda message: lines.append(message.record["message"]), level="WARNING")
    yield lines
    logger.remove(sink)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(read, name):
    rows = read(name, SAVED[name], column="question")
    assert [(row.id, row.fields, row.error) for row in rows] == [(row["id"], row, None) for row in TABLE]


@pytest.mark.parametrize("name", ["clean.jsonl", "pretty.json", "semicolons.csv", "lines.jsonl.gz", "table.parquet"])
def test_standard_input_may_hold_any_format(read, monkeypatch, name):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    content = SAVED[name]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Pipe(content.encode() if isinstance(content, str) else content)))
    assert [row.fields for row in read("unused", "", path="-", column="question")] == TABLE


def test_text_has_a_prompt_on_each_line_that_is_not_blank(read):
    rows = read("p.txt", '\ufeffOne, "two"\r\n\r\n  {three}\u2028four \r\n')
    assert [(row.id, row.line, row.fields) for row in rows] == [
        (0, 1, {"prompt": 'One, "two"'}),
        (1, 3, {"prompt": "  {three}\u2028four "}),
    ]
    assert read("p.txt", "a\n", template="Say {word}")[0].fields == {"word": "a"}


def test_a_table_of_one_column_keeps_its_commas(read):
    rows = read("p.csv", 'Prompt\nHello, you; too\n"two\nlines"\n')
    assert [row.fields for row in rows] == [{"prompt": "Hello, you; too"}, {"prompt": "two\nlines"}]


def test_a_name_in_the_header_may_hold_a_line_break(read):
    (row,) = read("p.csv", 'id,"Notes\n(optional)",prompt\n1,none,hi\n')
    assert (row.line, row.fields) == (3, {"id": "1", "Notes\n(optional)": "none", "prompt": "hi"})


def test_a_cell_may_exceed_128_kilobytes(read):
    text = "line\n" * 50_000
    assert read("p.csv", f'id,prompt\n1,"{text}"\n')[0].fields["prompt"] == text


def test_cells_under_a_setting_are_typed_unless_every_field_is_data(read):
    content = 'prompt,n,Stop,logprobs,temperature,choices\nhi,2,007,TRUE,,"[""a"",""b""]"\n'
    typed = {"prompt": "hi", "n": 2, "stop": "007", "logprobs": True, "temperature": None, "choices": ["a", "b"]}
    assert read("p.csv", content)[0].fields == typed
    assert read("p.csv", content, column="prompt")[0].fields["n"] == "2"


def test_a_table_typed_by_hand_or_saved_in_another_locale_gives_its_settings(read):
    expected = {"prompt": "a, b", "max_tokens": 4, "top_p": 0.5}
    assert read("p.csv", 'Max Tokens, Prompt, Top P\n4, "a, b", 0.5\n')[0].fields == expected
    assert read("p.csv", "prompt;max_tokens;top_p\na, b;4;0,5\n")[0].fields == expected
    assert read("p.csv", "prompt,continuation\nIt is, here\n")[0].fields["continuation"] == " here"


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("top_p", "0,125", 0.125),
        ("top_p", ".5", 0.5),
        ("temperature", "1.250", 1.25),
        ("max_tokens", "12,0", 12),
        ("max_tokens", "1,000", "1,000"),
        ("max_tokens", "1.000", "1.000"),
    ],
)
def test_a_number_is_read_with_either_decimal_sign_unless_that_could_mark_thousands(read, name, cell, value):
    assert read("p.csv", f"prompt;{name}\na;{cell}\n")[0].fields[name] == value


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.csv", "p.parquet"])
def test_names_are_matched_by_one_rule_in_every_format(read, name):
    given = {"prompt": "Hi", "Prompt": "data", "ID": "a", "Max_Tokens": 1, " top p": 0.5, "My Note": "x"}
    content = {
        "p.jsonl": json.dumps(given),
        "p.json": json.dumps([given]),
        "p.csv": ",".join(given) + "\nHi,data,a,1,0.5,x\n",
        "p.parquet": parquet([given]),
    }[name]
    (row,) = read(name, content)
    assert row.id == "a"
    assert row.fields == {"prompt": "Hi", "Prompt": "data", "id": "a", "max_tokens": 1, "top_p": 0.5, "My Note": "x"}
    (row,) = read(name, content, column="my_note")
    assert (row.id, row.fields["my_note"], "Max_Tokens" in row.fields) == ("a", "x", True)


def test_two_keys_for_one_field_fail_their_row(read):
    good, bad = read("p.jsonl", '{"Prompt": "a"}\n{"Prompt": "a", "PROMPT": "b"}')
    assert (good.fields, bad.error) == ({"prompt": "a"}, '"Prompt", "PROMPT" name the same field: keep one')


def test_a_message_quotes_a_value_with_its_control_characters_escaped():
    for control in (letter for letter in map(chr, range(0x3000)) if unicodedata.category(letter) in ("Cc", "Zl", "Zp")):
        assert shown(f"é{control}").isprintable()
        assert json.loads(shown(f"é{control}")) == f"é{control}"
    assert shown("\x9b" * 20) == '"' + "\\u009b" * 9 + "\\u..."


def test_a_table_may_give_its_prompts_as_token_ids(read):
    assert read("p.csv", 'id,prompt_token_ids\na,"[5, 6]"\n')[0].fields["prompt_token_ids"] == [5, 6]


def test_a_stray_quote_or_comma_fails_its_own_row_and_swallows_no_other(read):
    rows = read("p.csv", 'id,prompt\na,"open\nb,fine\nc,one, two\nd,"fine too"\ne,"open at the end\nf,last\n')
    assert [(row.line, row.fields.get("prompt")) for row in rows] == [
        *[(2, None), (3, "fine"), (4, None), (5, "fine too"), (6, None), (7, "last")]
    ]
    assert "quote" in rows[0].error
    assert "3 cells" in rows[2].error


@pytest.mark.parametrize("separator", ",;\t|")
def test_what_the_csv_module_writes_is_read_back(read, separator):
    rng = random.Random(separator)
    pieces = ['"', '"', "\n", " ", " ", separator, "a", "é", "\\"]
    table = [[str(n), *("".join(rng.choices(pieces, k=rng.randrange(7))) for _ in "ab")] for n in range(1500)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["id", "a", "b"], *table])
    assert [list(row.fields.values()) for row in read("p.csv", text.getvalue(), column="a")] == table


def test_spaces_around_a_quoted_cell_are_no_part_of_it(read):
    content = 'id,prompt\n1, "Say hello, politely"\n2, "Hi"\n3,"Hi" \n4,  "two\nlines" \n5, "Hi" she said\n6, bare \n'
    prompts = ["Say hello, politely", "Hi", "Hi", "two\nlines", ' "Hi" she said', " bare "]
    assert [row.fields["prompt"] for row in read("p.csv", content)] == prompts
    assert read("p.tsv", 'id\tprompt\n1\t "Hi"\n')[0].fields["prompt"] == ' "Hi"'


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t"])
def test_rows_that_two_stray_quotes_make_one_get_a_warning(read, warnings, separator):
    content = 'id,prompt\n1,"To be or not\n2,Name a river\n3,A pipe of 12"\n4,last\n'.replace(",", separator)
    assert [row.id for row in read("p.csv", content)] == ["1", "4"]
    assert [warning[:12] for warning in warnings] == ["Lines 2 to 4"]


@pytest.mark.parametrize(
    "content",
    [
        'id,prompt\n1,"Dear Ann,\nWell, it rains.\nYours, Bo"\n',
        'id,prompt\n1,"Hello,\nBo"\n',
        'prompt,id\n"two\nlines",1\n',
        'prompt\n"two\nlines"\n',
    ],
)
def test_prose_of_several_lines_gets_no_warning(read, warnings, content):
    assert (len(read("p.csv", content)), warnings) == (1, [])


@pytest.mark.parametrize(
    "shape", [[1100] * 16_000, [MAX_ROW_BYTES + 9, 1, 1], [1, 1, 2 * MAX_ROW_BYTES]], ids=["many", "first", "last"]
)
def test_a_quoted_cell_past_the_limit_is_one_row_that_is_too_large(read, shape):
    cell = "\n".join('x,""' + "y" * length for length in shape)
    rows = read("p.csv", f'tag,prompt\na,first\nb,"{cell}"\nc,"last"\n', header_line=1)
    assert [(row.line, row.fields.get("prompt")) for row in rows] == [(2, "first"), (3, None), (3 + len(shape), "last")]
    assert "limit of 16 MiB" in rows[1].error


def test_a_quote_that_is_never_closed_spares_the_rows_of_a_file_past_the_limit(read):
    rows = read("p.csv", 'tag,prompt\na,"open\n' + f"b,{'y' * (1 << 20)}\n" * 17, header_line=1)
    assert [row.error is None for row in rows] == [False] + [True] * 17


def test_each_line_is_split_at_most_twice_however_many_quotes_stay_open(read, monkeypatch):
    texts, split = [], Dialect.split
    monkeypatch.setattr(Dialect, "split", lambda self, text: texts.append(text) or split(self, text))
    rows = read("p.csv", "id,prompt\nfirst,fine\n" + "".join(f'{n},5 x 3","b\n' for n in range(1000)))
    assert [row.line for row in rows if row.error] == list(range(3, 1003))
    assert len(texts) <= 2 * len(rows)


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["", "marked"])
@pytest.mark.parametrize(
    "second", ["ID,Prompt\n2,b", "prompt,id\nb,2", '"Prompt","id"\n"b","2"', "prompt;id\nb;2", "prompt, id\nb, 2"]
)
def test_joined_tables_are_each_read_by_their_own_header(read, warnings, mark, second):
    rows = read("p.csv", f"{mark}id,prompt\n1,a\n{mark}{second}\n{mark}id,prompt\n3,c\n")
    assert [row.fields for row in rows] == [{"id": id, "prompt": prompt} for id, prompt in ("1a", "2b", "3c")]
    assert not warnings


def test_a_joined_table_with_other_columns_gets_a_warning(read, warnings):
    rows = read("p.csv", "id,prompt,topic\n1,a,x\nlang,Prompt,id\nde,b,2\n")
    assert rows[1].fields == {"lang": "de", "prompt": "b", "id": "2"}
    assert [warning[:6] for warning in warnings] == ["Line 3"]


def test_a_repeated_header_may_hold_a_line_break(read):
    assert len(read("p.csv", '"Notes\n(optional)",prompt\nnone,hi\n' * 2)) == 2


def test_a_row_whose_cells_read_like_names_is_still_a_row(read):
    lines = ["Why?,question,answer", "question,noun,yes", "a|question|id|kind|answer,x,y"]
    rows = read("p.csv", "\n".join(["question,kind,answer", *lines]), column="question")
    assert [",".join(row.fields.values()) for row in rows] == lines


@pytest.mark.parametrize(("name", "header"), [("p.txt", ""), ("p.csv", "prompt\n")])
def test_joined_files_of_prompts_alone_lose_their_byte_order_marks(read, warnings, name, header):
    rows = read(name, f"\ufeff{header}a\n\ufeff{header}b\n\ufeff{header}\nc\n")
    assert ([row.fields["prompt"] for row in rows], warnings) == (["a", "b", "c"], [])
    read(name, f"\ufeff{header}a\ufeff{header}b\n")
    assert "add a line break" in warnings[0]


def test_a_bare_repeat_of_a_lone_columns_name_fails_its_row(read):
    rows = read("p.csv", 'word\ncat\nWord\n"word"\n', column="word")
    assert [row.fields.get("word") for row in rows] == ["cat", None, "word"]
    assert "repeats the header" in rows[1].error


def test_plain_tsv_may_start_a_cell_with_a_quote(read):
    assert read("p.tsv", 'id\tprompt\n1\t"Hi" she said\n')[0].fields["prompt"] == '"Hi" she said'


def test_a_header_that_could_be_either_of_two_lines_is_refused_until_one_is_named(read):
    content = "Prompt\nid,prompt\n1,hi\n"
    with pytest.raises(SetupError, match=r"(?s)line 1 and line 2.*input\.header_line"):
        read("p.csv", content)
    assert [row.fields for row in read("p.csv", content, header_line=2)] == [{"id": "1", "prompt": "hi"}]
    assert [row.line for row in read("p.csv", "title\n" * 70 + content, header_line=72)] == [73]
    with pytest.raises(SetupError, match='Found: "1", "hi"'):
        read("p.csv", content, header_line=3)


def test_a_cell_that_reads_like_the_column_is_not_taken_for_the_header(read):
    content = ",text,kind\n0,Fine.,answer\n1,Why?,question\n2,Hm,text\n"
    with pytest.raises(SetupError, match=r'(?s)Found: "text", "kind".*input\.header_line=3'):
        read("p.csv", content, column="question")
    assert [row.fields["text"] for row in read("p.csv", content, column="text")] == ["Fine.", "Why?", "Hm"]


@pytest.mark.parametrize(("name", "kind"), [("clean.tsv", "csv"), ("title.csv", "csv"), ("clean.jsonl", "json")])
def test_rows_in_a_file_named_like_text_are_not_taken_for_prompts(read, name, kind):
    with pytest.raises(SetupError, match=f"input.format={kind}"):
        read("p.txt", SAVED[name], template="Answer {question}")
    for file, keys in (("p.txt", {"format": kind}), ("unnamed", {})):
        assert [row.fields for row in read(file, SAVED[name], template="Answer {question}", **keys)] == TABLE
    assert read("p.txt", SAVED[name], format="text")[0].fields == {"prompt": SAVED[name].split("\n")[0]}


def test_text_may_look_like_json_or_mention_a_prompt(read):
    lines = ['{"a": 1} is what?', "Be quick, prompt, and kind", "Why?"]
    assert [row.fields["prompt"] for row in read("p.txt", "\n".join(lines))] == lines


def test_parquet_values_that_json_lacks_become_text(read):
    content = parquet([{"Prompt": "hi", "day": datetime.date(2024, 1, 2), "raw": b"ab"}])
    assert read("p.parquet", content)[0].fields == {"prompt": "hi", "day": "2024-01-02", "raw": "ab"}


@pytest.mark.parametrize("name", ["clean.jsonl", "compact.json", "semicolons.csv", "table.parquet"])
@pytest.mark.parametrize("keys", [{}, {"column": "text"}, {"template": "{question} {text}"}], ids=str)
def test_a_missing_column_lists_those_found(read, name, keys):
    with pytest.raises(SetupError, match='Found: "id", "question", "note"') as refusal:
        read(name, SAVED[name], **keys)
    assert ('names "text",' if keys else "input.column") in str(refusal.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["p.csv", "p.txt", "p.json", "p.jsonl"])
def test_text_in_another_encoding_names_the_setting_that_reads_it(read, name, encoding):
    content = {"p.csv": "prompt\ncafé\n", "p.txt": "café\n", "p.json": '[{"prompt": "café"}]'}.get(name)
    content = (content or '{"prompt": "café"}\n').encode(encoding)
    with pytest.raises(SetupError, match=r"input\.encoding"):
        read(name, content)
    assert [row.fields for row in read(name, content, encoding=encoding)] == [{"prompt": "café"}]


@pytest.mark.parametrize(
    ("saved", "setting", "cure"),
    [
        ("utf-16-le", "utf-8", "utf-16"),
        ("utf-16-be", "cp1252", "utf-16"),
        ("utf-32-le", "utf-16", "utf-32"),
        ("utf-8", "cp1252", "utf-8"),
    ],
)
def test_a_byte_order_mark_of_another_encoding_gives_the_value_to_set(read, saved, setting, cure):
    content = "\ufeff你好\n".encode(saved)
    with pytest.raises(SetupError, match=rf"Set input\.encoding={cure}\."):
        read("p.txt", content, encoding=setting)
    assert read("p.txt", content, encoding=cure)[0].fields == {"prompt": "你好"}


def test_one_wrong_byte_in_a_long_table_is_shown_with_the_text_around_it(read):
    with pytest.raises(SetupError, match=r"au caf\\xe9 noir"):
        read("p.csv", b"prompt\n" + b"fine\n" * 50_000 + b"au caf\xe9 noir\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "a"} {"prompt": "b"}', "one object to a line"),
        (b'{"prompt": "a",', "spans lines"),
        (b'{"prompt": "a", }', "trailing comma"),
        (b"// my prompts", "a comment"),
        (b"```json", "code fence"),
        (b"[1, 2]", "JSON object"),
        (b'{"prompt": "caf\xe9"}', "input.encoding"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"id": 1.5, "prompt": "a"}', "the id is 1.5"),
        (b'{"prompt": "a", "x": ' + b"1" * 5000 + b"}", "digits"),
        (b'{"x": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "limit of 100"),
        (b"[" * 200_000, "limit of 100"),
        (b'{"prompt": "' + b"a" * 2 * MAX_ROW_BYTES + b'"}', "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_line_fails_alone(read, line, cause):
    first, bad, last = read("p.jsonl", b'{"prompt": "a"}\n' + line + b'\n{"prompt": "b"}\n')
    assert (first.error, last.error, last.line, last.fields) == (None, None, 3, {"prompt": "b"})
    assert cause in bad.error


def test_duplicate_ids_are_named_with_their_lines(read):
    lines = [{"id": id, "prompt": "a"} for id in ("x", 1, "1", "x", 1)]
    with pytest.raises(SetupError, match=r'ids: "x" on lines 1 and 4; 1 on lines 2 and 5\.'):
        read("p.json", "\n".join(map(json.dumps, lines)))


def test_a_damaged_line_whose_number_is_another_rows_id_goes_by_its_line(read):
    rows = read("p.jsonl", '{"id": 1, "prompt": "a"}\n{"id": 2, "pro\n{"id": 3, "prompt": "a"}\n')
    assert [row.id for row in rows] == [1, "line 2", 3]
    assert [row.id for row in read("p.csv", "id,prompt\n1,a\n2,b,c\n3,d\n")] == ["1", "line 3", "3"]


def test_an_array_longer_than_the_readers_window_keeps_every_row_and_its_line(read):
    items = [{"prompt": "é" * (n * 37 % 5000), "n": n + 1} for n in range(200)]
    rows = read("p.json", "[\n" + ",\n".join(map(json.dumps, items)) + "\n]")
    assert [(row.line, row.fields) for row in rows] == list(enumerate(items, 2))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": b}]', "Line 3"),
        ("p.json", '[\n{"prompt": "a"}', "Line 2"),
        ("p.jsonl", "\n\n", "no rows"),
        ("p.jsonl", "plain words\n", "input.format"),
        ("p.jsonl.gz", gzip.compress(LINES.encode())[:-12], "gzip"),
        ("p.parquet", parquet(TABLE)[:-9], "damaged"),
        ("p.parquet", parquet([{"prompt": "a"}]) + parquet([{"prompt": "b"}]), "joined end to end"),
        ("p.csv", 'id,prompt\n1,"a"Prompt,ID\nb,2\n', "Line 2 of the input runs into"),
        ("p.csv", "id,prompt\n1,aprompt,id\nb,2\n", "Line 2 of the input runs into"),
        ("p.xlsx", b"PK\x03\x04...", "Save it as CSV"),
        ("p.csv", "prompt,a,a\n1,2,3\n", 'more than one column called "a"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(name, content)


def test_a_changed_byte_in_a_parquet_file_with_checksums_is_noticed(read):
    file = io.BytesIO()
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["river"]}), file, **options)
    with pytest.raises(SetupError, match="damaged"):
        read("p.parquet", file.getvalue().replace(b"river", b"rover"))


def test_the_limit_stops_reading(read):
    assert len(read("p.json", '[{"prompt": "a"}, {"prompt": "b"}, broken', limit=2)) == 2


def damage(content, rng, first=0):
    """Change a few bytes from `first` on, and maybe cut the end off."""
    data = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(first, len(data))
        junk = rng.choice([b"", b'"', b"\n", b",", b"\t", b"\\", b"{", b"]", b"\0", b"\r", rng.randbytes(1)])
        data[at : at + rng.randint(0, 2)] = junk
    return bytes(data[: rng.randrange(first, len(data))] if rng.random() < 0.2 else data)


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.csv", "p.tsv", "p.txt", "p.jsonl.gz", "p.parquet"])
def test_damaged_files_give_rows_or_a_refusal_and_no_row_vanishes(read, name):
    items = [{"prompt": f"<{n}> and, so", "tag": f"t{n}"} for n in range(12)]
    lines = "".join(json.dumps(item) + "\n" for item in items).encode()
    content = {
        "p.jsonl": lines,
        "p.json": json.dumps(items, indent=1).encode(),
        "p.csv": b"prompt,tag\n" + "".join('"{prompt}",{tag}\n'.format(**item) for item in items).encode(),
        "p.tsv": b"prompt\ttag\n" + "".join("{prompt}\t{tag}\n".format(**item) for item in items).encode(),
        "p.txt": "".join(item["prompt"] + "\n" for item in items).encode(),
        "p.jsonl.gz": gzip.compress(lines, mtime=0),
        "p.parquet": parquet(items),
    }[name]
    rng = random.Random(name)
    refused = 0
    for _ in range(150):
        damaged = damage(content, rng, first=11 if name.endswith("sv") else 1)
        try:
            rows = read(name, damaged)
        except SetupError:
            refused += 1
            continue
        if name.endswith((".gz", ".parquet")):
            assert len(rows) == len(items)
            continue
        # A row's mark is in some row's fields, or else the line that holds it is reported.
        text, failed = json.dumps([row.fields for row in rows]), {row.line for row in rows if row.error}
        split = damaged.split(b"\n") if name == "p.jsonl" else damaged.splitlines()
        for n in range(len(items)):
            for number, line in enumerate(split, 1):
                if b"<%d>" % n in line and f"<{n}>" not in text:
                    assert {number, number - 1} & failed if name.endswith("sv") else number in failed, damaged
    assert refused > 0 if name.endswith((".json", ".gz", ".parquet")) else refused < 50
