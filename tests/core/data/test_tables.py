import csv
import io
import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.data.formats.tables import Row, column_name, read_table
from haltwise.errors import HaltwiseError, Notice

pytestmark = pytest.mark.filterwarnings("error::haltwise.errors.Notice")

HINT = ("text", "path", "label")
PLANTED = [{"text": "Hi, you", "label": "007"}, {"text": "café", "label": "NA"}]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
with_and_without_hint = pytest.mark.parametrize("expected", [HINT, ()])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def write_and_read(text, suffix=".csv", expected=HINT, encoding="utf-8"):
        path = folder / f"rows{suffix}"
        path.write_bytes(text.encode(encoding))
        return read_table(path, expected=expected)

    return write_and_read


def cells(table):
    return [row.cells for row in table.rows]


def texts(table):
    return [row.cells["text"] for row in table.rows]


@with_and_without_hint
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".csv", 'text,label\n"Hi, you",007\ncafé,NA'),
        (".CSV", '\ufeff Text ,LABEL\r\n"Hi, you",007\r\ncafé,NA\r\n'),
        (".csv", "text;label\nHi, you;007\ncafé;NA\n"),
        (".csv", "sep=;\ntext;label\nHi, you;007\ncafé;NA\n"),
        (".csv", "text\tlabel\nHi, you\t007\ncafé\tNA\n"),
        (".csv", '\n,\ntext,label\n\n"Hi, you",007\n  \ncafé,NA\n,\n'),
        (".csv", 'text,label,,\n"Hi, you",007,,\ncafé,NA\n'),
        (".csv", 'text,label\n"Hi, you",007,\ncafé,NA,\n'),
        (".csv", 'label, text\n007, "Hi, you"\nNA, café\n'),
        (".csv", '```csv\ntext,label\n"Hi, you",007\ncafé,NA\n```\n'),
        (".tsv", '"text"\t"label"\n"Hi, you"\t"007"\n"café"\t"NA"\n'),
        (".jsonl", '{"text": "Hi, you", "label": "007"}\n\n{"Label": "NA", "text": "caf\\u00e9"}'),
        (".json", '// Export\n[{"text": "Hi, you", "label": "007"},\n{"text": "café", "label": "NA"},]'),
    ],
)
def test_every_way_of_saving_a_table_reads_alike(read, suffix, text, expected):
    assert cells(read(text, suffix, expected)) == PLANTED


def test_excels_unicode_text_is_read(read):
    assert cells(read('text\tlabel\r\n"Hi, you"\t007\r\ncafé\tNA\r\n', ".tsv", encoding="utf-16")) == PLANTED


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("Survey\n", ()),
        ("Survey;\n;\n", ()),
        ("Survey, May\n\n", ()),
        ("By;Ann\nOn;Monday\n", HINT),
        ("Label;x\n", HINT),
    ],
)
def test_title_rows_are_passed_over_with_a_notice(read, title, expected):
    with pytest.warns(Notice, match=f"rows.csv:{title.count(chr(10)) + 1}: .*header"):
        assert cells(read(title + "text;label\nHi, you;007\ncafé;NA\n", expected=expected)) == PLANTED


def test_a_value_that_looks_like_a_column_name_is_no_header(read):
    table = read("sentence,kind\na,photo\nb,text\nc,photo\n")
    assert (table.columns, len(table.rows)) == (("sentence", "kind"), 3)


@with_and_without_hint
@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("lines", [["a, b", "c, d"], ["a;b", "c", "d,e", "text", "None"], ['"Go" he said', '5" disk']])
def test_one_column_tables_keep_whole_lines(read, lines, suffix, expected):
    assert texts(read("\n".join(["text", *lines]), suffix, expected)) == lines


def test_rows_know_the_line_on_which_they_start(read):
    table = read('sep=,\ntext,label\n"a\n\nb",x\n\nc,y\n')
    assert table.rows == [Row(3, {"text": "a\n\nb", "label": "x"}), Row(7, {"text": "c", "label": "y"})]
    assert [row.line for row in read(json.dumps([{"a": 1}, {"a": 2}], indent=1), ".json").rows] == [2, 5]


def test_a_very_long_cell_is_whole(read):
    assert texts(read('text,label\n"' + 'a ""\n' * 100_000 + '",x\n')) == ['a "\n' * 100_000]


def test_an_unnamed_column_gets_a_name(read):
    assert cells(read(",text\n0,a\n")) == [{"column 1": "0", "text": "a"}]
    assert column_name(" Straße\xa0") == "strasse"


@pytest.mark.parametrize("sentences", [['"Open', "plain"], ['"Whole"', 'a "part" of it'], ['"Go," he said.', '"Yes"']])
def test_bare_quotes_in_tsv_are_text(read, sentences):
    assert texts(read("path\ttext\tage\n" + "".join(f"a.mp3\t{line}\t\n" for line in sentences), ".tsv")) == sentences


def test_quotes_that_pair_up_across_rows_never_merge_them_silently(read):
    with pytest.warns(Notice, match="rows.tsv:2: .*read as text"):
        assert texts(read('text\tlabel\n"Open\tx\nplain\ty\nshut"\tz\n', ".tsv")) == ['"Open', "plain", 'shut"']
    with pytest.warns(Notice, match="join lines 2 to 4"):
        read('text,label\n"Open,x\nplain,y\nshut",z\n')


def test_short_rows_and_repeated_headers_get_a_notice(read):
    with pytest.warns(Notice, match="rows.csv:3: .*fewer cells"):
        assert cells(read("text,label\na,x\nb\n"))[1] == {"text": "b", "label": ""}
    with pytest.warns(Notice, match="rows.csv:3: the header is repeated"):
        assert texts(read("text,label\na,x\ntext,label\nb,y\n")) == ["a", "b"]


def test_json_values_keep_their_spelling(read):
    table = read('{"a": 1.10, "b": 1e3, "c": true, "d": null, "e": [1.0, {"é": null}]}\n{"f": -0}', ".ndjson")
    assert table.columns == tuple("abcdef")
    assert list(table.rows[0].cells.values()) == ["1.10", "1e3", "true", "", '[1.0, {"é": null}]', ""]
    assert list(table.rows[1].cells.values()) == ["", "", "", "", "", "-0"]


def test_half_an_emoji_is_replaced(read):
    with pytest.warns(Notice, match="half a character"):
        assert texts(read('{"text": "\\ud83d\\ude00 \\ud83d"}', ".jsonl")) == ["😀 \ufffd"]


@with_and_without_hint
@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".csv", "text,label\na,x\nb,c,y\n", ":3: this row has 3 cells"),
        (".csv", "text,label\na,b,x\nc,d,y\n", ":2: this row has 3 cells"),
        (".csv", "text,label,\na,x,\nb,c,y\n", ":3: this row has 3 cells"),
        (".csv", "text,label,note\na,x,\nb,c,y,\n", ":3: this row has 4 cells"),
        (".csv", 'text,label\na,x\n"b,y\nc,z\n', ":3: .*not closed"),
        (".csv", 'text,label\n"a,x\n"b",y\n', ":2: .*not closed"),
        (".tsv", 'label\ttext\nx\t"a\nb', ":2: .*not closed"),
        (".csv", "text,Text\na,b\n", ":1: two columns are named 'text'"),
        (".csv", "text,label\n", ":1: the table has no rows"),
        (".csv", ";;\n", ":1: the table has no rows"),
        (".json", "[]", ":1: the table has no rows"),
        (".jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}', ":2: this row is not valid JSON"),
        (".jsonl", '{"a": 1}\n[1]', r":2: \[1\] is not a JSON object"),
        (".jsonl", '{"a": 1, "a": 2}', ":1: two columns are named 'a'"),
        (".json", '[{"a": 1},\n{"a": 2}', ":2: the array is not closed"),
        (".json", '[{"a": 1}]\n[{"a": 2}]', ":1: more follows"),
        (".xlsx", "PK", ": .*CSV UTF-8"),
        (".parquet", "PAR1", ": .*ending in .csv"),
    ],
)
def test_faults_name_their_place_and_cause(read, suffix, text, message, expected):
    with pytest.raises(HaltwiseError, match=f"rows{suffix}{message}"):
        read(text, suffix, expected)


@quick
@given(
    rows=st.lists(st.tuples(st.text('aé ,;|"\n\u2028'), st.sampled_from(["007", "NA", 'a"b', "x,y"])), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    expected=st.sampled_from([HINT, ()]),
)
def test_what_the_csv_module_writes_round_trips(read, rows, delimiter, quoting, expected):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *rows])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*quotes join lines")
        assert [tuple(row.values()) for row in cells(read(text.getvalue(), expected=expected))] == rows


@quick
@given(st.lists(st.fixed_dictionaries({"text": st.text(), "label": st.text()}), min_size=1), st.booleans())
def test_what_the_json_module_writes_round_trips(read, rows, as_array):
    text = json.dumps(rows, indent=2) if as_array else "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert cells(read(text, ".json")) == rows
