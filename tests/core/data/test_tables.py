import csv
import io
import json
import warnings

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import HaltwiseError, Notice
from haltwise.data.formats.tables import column_name, read_table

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
    return [{name: row.cells[name] for name in table.columns} for row in table.rows if any(row.cells.values())]


def texts(table):
    return [row["text"] for row in cells(table)]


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
        (".csv", 'text,label\n  "Hi, you"  ,007\n"café" ,NA\n'),
        (".txt", "text\tlabel\nHi, you\t007\ncafé\tNA\n"),
        (".json", '{"text": "Hi, you",\n "label": "007"}\n{"text": "café",\n "label": "NA"}'),
        (".jsonl", '{"text": "Hi, you", "label": "007"},\n\ufeff{"text": "café", "label": "NA"} // last'),
        (".json", '{"text": ["Hi, you", "café"], "label": ["007", "NA"]}'),
        (".json", '{"data": [{"text": "Hi, you", "label": "007"}, {"text": "café", "label": "NA"}]}'),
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


@pytest.mark.parametrize(
    ("name", "text", "first_line"),
    [
        ("a.csv", "good day\n\ntext\nbye now\n", 1),
        ("a.xlsx", "good day\n\ntext\nbye now\n", 1),
        ("a.csv", "good day\nbye now\ntext, please\nyes, do\n", 1),
        ("a.csv", "good day\nbye now\nwell,ok\nyes,do\n", 1),
        ("a.csv", "body\ngood day\n\ntext\nbye now\n", 2),
        ("a.csv", "kind,text\nx,good day\nlabel,text\ny,bye now\n", 2),
        ("a.csv", "Survey\n\nid,text\n1,good day\n", 4),
    ],
)
def test_an_input_that_looks_like_a_header_costs_no_row_above_it(tmp_path, name, text, first_line):
    (path := tmp_path / name).write_text(text)
    if path.suffix == ".xlsx":
        pd.Series(text.splitlines()).to_excel(path, header=False, index=False)
    with warnings.catch_warnings(action="ignore", category=Notice):
        lines = [int(row.where.rpartition(":")[2]) for row in read_table(path, HINT, is_lazy=True).rows]
    assert lines == list(range(first_line, text.count("\n") + 1))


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
    places = {row.cells["text"]: row.where.rpartition("rows")[2] for row in table.rows}
    assert (places["a\n\nb"], places["c"]) == (".csv:3", ".csv:7")
    assert read(json.dumps([{"a": 1}, {"a": 2}], indent=1), ".json").rows[1].where.endswith("rows.json, row 2")


def test_a_space_after_the_delimiter_may_stand_before_any_quoted_cell(read):
    assert texts(read('label, text\nx, "so,"\ny, "a\nb"\n')) == ["so,", "a\nb"]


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
    with pytest.warns(Notice, match="rows.csv:2: quotes join"):
        read('text,label\n"Open,x\nplain,y\nshut",z\n')


def test_sparks_backslashes_escape_quotes_only_where_nothing_else_fits(read):
    assert texts(read('text,label\n"say \\"hi\\", \\\\o",x\n"\\"5\\"",y\n')) == ['say "hi", \\o', '"5"']
    assert texts(read('text,label\n"C:\\",x\n"a \\""b""",y\n')) == ["C:\\", 'a \\"b"']
    with pytest.warns(Notice, match="rows.csv:2: .*outer quotes were kept"):
        assert cells(read('text,label\n"say "hi" now","x"\n')) == [{"text": '"say "hi" now"', "label": "x"}]


def test_short_rows_and_repeated_headers_get_a_notice(read):
    with pytest.warns(Notice, match="rows.csv:3: .*fewer cells"):
        assert cells(read("text,label\na,x\nb\n"))[1] == {"text": "b", "label": ""}
    with pytest.warns(Notice, match="rows.csv:3: the header is repeated"):
        assert texts(read("text,label\na,x\ntext,label\nb,y\n")) == ["a", "b"]


def test_json_values_keep_their_spelling(read):
    table = read('{"a": 1.10, "b": 1e3, "c": true, "d": null, "e": [1.0, {"é": null}]}\n{"f": -0, "a": NaN}', ".ndjson")
    assert table.columns == tuple("abcdef")
    assert list(cells(table)[0].values()) == ["1.10", "1e3", "true", "", '[1.0, {"é": null}]', ""]
    assert list(cells(table)[1].values()) == ["", "", "", "", "", "-0"]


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
        (".csv", "text,Text\na,b\n", ": two columns are named 'text'"),
        (".csv", "text,label\n", ": the table has no rows"),
        (".csv", ";;\n", ": the table has no rows"),
        (".json", "[]", ": the table has no rows"),
        (".jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}', ":2: this is not valid JSON"),
        (".jsonl", '{"a": 1}\n[1]', r":2: \[1\] is not a JSON object"),
        (".jsonl", '{"a": 1}\n{"a": 1, "a": 2}', ":2: .*one key twice"),
        (".json", '[{"a": 1},\n{"a": 2}', ": .*cut short"),
        pytest.param(".json", "[" * 100_000, ": this is not valid JSON", id="nested"),
        (".json", '[{"a": 1}]\n[{"a": 2}]', ", row 1: .* is not a JSON object"),
        (".xls", "PK", ": .*Save it as .xlsx"),
        (".xlsx", "PK", ": cannot be read as a workbook"),
        (".parquet", "PAR1", ": cannot be read as Parquet"),
        (".csv.gz", "text", ": cannot be unpacked"),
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
        warnings.filterwarnings("ignore", ".*quotes join")
        assert [tuple(row.values()) for row in cells(read(text.getvalue(), expected=expected))] == rows


@quick
@given(st.lists(st.fixed_dictionaries({"text": st.text(), "label": st.text()}), min_size=1), st.booleans())
def test_what_the_json_module_writes_round_trips(read, rows, as_array):
    text = json.dumps(rows, indent=2) if as_array else "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert [row.cells for row in read(text, ".json").rows] == rows


@quick
@given(st.text('ab,;\t"\\\n {}[]:1'), st.sampled_from([".csv", ".tsv", ".txt", ".json", ".jsonl"]), st.booleans())
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, text, suffix, is_lazy):
    (path := tmp_path_factory.getbasetemp() / f"any{suffix}").write_text(text, "utf-8-sig")
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            assert read_table(path, ("a", "b"), is_lazy=is_lazy).rows
    except HaltwiseError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize("again", ["\ufefftext,label", '\ufeff"text","label"', "Text, LABEL"])
def test_the_header_of_a_joined_file_is_no_example(read, again):
    with pytest.warns(Notice, match="rows.csv:3: the header is repeated"):
        assert texts(read(f"\ufefftext,label\na,x\n{again}\nb,y\n")) == ["a", "b"]


def test_files_joined_with_their_columns_in_two_orders_are_refused(read):
    with pytest.raises(HaltwiseError, match=r"rows\.csv:3: .*another order"):
        read("text,label\na,x\nlabel,text\ny,b\n")


def test_rows_taken_for_a_title_are_counted(read):
    with pytest.warns(Notice, match=r"rows\.csv:4: .* 2 row\(s\) are not used"):
        assert texts(read("Survey\nof May\n\ntext,label\na,x\n")) == ["a"]
