import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sources import refusal, rows, texts, written

HEADER = ["prompt", "completion"]
BODY = [["Café, or tea?", 'He said "tea";\nthen left.'], ["007", "1.10"], ["null", "TRUE"], [" NA ", ""]]
EXPECTED = [dict(zip(HEADER, row, strict=True)) for row in BODY]


def table(cells, **dialect):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n", **dialect}).writerows(cells)
    return output.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "cells",
    [
        [HEADER, *BODY],
        [[], HEADER, ["", ""], *BODY, [], [" "]],
        [["Export of March"], [], HEADER, *BODY],
        [["Export of March", ""], ["Made on", "2024-03-01"], HEADER, *BODY],
        [["Prompt, with answers"], HEADER, *BODY],
        [[" prompt ", "completion "], *BODY],
        [[*row, "", ""] for row in [HEADER, *BODY]],
        [["", *HEADER], *[[str(index), *row] for index, row in enumerate(BODY)]],
        [HEADER, *BODY[:2], HEADER, *BODY[2:]],
    ],
    ids=["clean", "blank rows", "title", "wide title", "telling title", "blanks", "margin", "index", "joined"],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(tmp_path, delimiter, cells):
    saved = table(cells, delimiter=delimiter).replace("\n", "\r\n").encode("utf-16")
    assert rows(written(tmp_path / "a.csv", saved)) == EXPECTED


@given(
    body=st.lists(st.tuples(*[st.text(',;\t|" \nab1', max_size=8)] * 2), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_cells_come_back_as_written(tmp_path_factory, body, delimiter, quoting):
    body = [(prompt + "?", completion) for prompt, completion in body]
    path = written(
        tmp_path_factory.mktemp("csv") / "a.csv", table([HEADER, *body], delimiter=delimiter, quoting=quoting)
    )
    assert [tuple(row.values()) for row in rows(path)] == body


@pytest.mark.parametrize(
    "content",
    ['sep=;\nQ;A\n"x; y";z\n', 'Q, A\n"x; y", z\n', 'My notes\nQ;A\n"x; y";z\n', "Q\tA\nx; y\tz"],
)
def test_a_header_of_unknown_names_is_found_too(tmp_path, content):
    assert rows(written(tmp_path / "a.csv", content)) == [{"Q": "x; y", "A": "z"}]


def test_columns_named_in_the_recipe_mark_the_header(tmp_path):
    path = written(tmp_path / "a.csv", "Made on,Monday\nQ,A\nx,y\n")
    assert rows(path, columns={"prompt": "q", "completion": "a"}) == [{"Q": "x", "A": "y"}]


def test_a_single_column_is_not_split(tmp_path):
    path = written(tmp_path / "a.csv", 'Title\n\ntext\na; b\nc, d\n"e,\nf"\ntext\nprompt,completion\n')
    assert texts(path) == ["a; b", "c, d", "e,\nf", "text", "prompt,completion"]


def test_the_title_that_is_left_out_is_announced(tmp_path, capsys):
    rows(written(tmp_path / "a.csv", "Title\n\ntext\na\n"))
    assert "header is on line 3" in capsys.readouterr().err


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    path = written(tmp_path / "a.tsv", 'id\ttext\n1\t"Hello" he said\n2\t"Open\n3\tplain\n')
    assert texts(path) == ['"Hello" he said', '"Open', "plain"]
    assert texts(written(tmp_path / "a.tsv", 'text\n"Hello" he said\n')) == ['"Hello" he said']


@pytest.mark.parametrize("broken", [b"x,y,z", b"x", b'x,"never closed', b'"x"y,z', b"x,caf\xe9"])
def test_a_broken_row_is_named_by_its_line_and_swallows_no_other(tmp_path, broken):
    path = written(tmp_path / "a.csv", b'id,text\n1,"a\nb"\n' + broken + b'\n2,c\n3,"d"\nx\n')
    assert rows(path) == [{"id": "1", "text": "a\nb"}, 4, {"id": "2", "text": "c"}, {"id": "3", "text": "d"}, 7]


def test_a_long_cell_is_read(tmp_path):
    assert texts(written(tmp_path / "a.csv", "id,text\n1," + "a" * 500_000)) == ["a" * 500_000]


def test_two_possible_delimiters_need_the_option(tmp_path):
    path = written(tmp_path / "a.csv", "a,b;c\n1,2;3\n")
    assert "delimiter" in refusal(path).remedy
    assert rows(path, delimiter=";") == [{"a,b": "1,2", "c": "3"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("text,text\na,b\n", "2 columns"), ("id,text\n", "empty"), (",,\n\n", "empty"), ("```csv\ntext\na\n```", "fence")],
)
def test_an_unusable_table_is_refused(tmp_path, content, cause):
    assert cause in refusal(written(tmp_path / "a.csv", content)).cause
