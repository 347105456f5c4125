import pytest

from edgefleet_common.errors import InputError
from edgefleet_common.text_files import parse_headed_table, parse_table


def table(text, **options):
    found = parse_headed_table(text, "t.csv", lambda it: it in ("text", "review"), **options)
    return found and [found[0], *(row.cells for row in found[1])]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", ["", "review\n\n", "review,,\n", "Exported on Monday\n"])
def test_a_header_is_found_below_a_title_whatever_separates_the_cells(separator, above):
    text = above + "text,label\n hello ,a\n,\ntext,label\nbye,b\n"
    expected = [["text", "label"], ["hello", "a"], ["bye", "b"]]
    assert table(text.replace(",", separator)) == expected


def test_a_value_that_looks_like_a_heading_does_not_make_its_row_the_header():
    assert table(",text,label\n0,hello,review") == [["", "text", "label"], ["0", "hello", "review"]]
    assert table("text\tlabel\na, review, b\tc") == [["text", "label"], ["a, review, b", "c"]]


def test_a_table_of_one_column_and_one_with_no_header():
    assert table("text\nhello") == [["text"], ["hello"]]
    assert table("hello,a") is None
    assert table("") is None


def test_a_stray_quote_is_refused_unless_tabs_separate_the_cells():
    with pytest.raises(InputError, match=r"t\.csv, line 2, cannot be read"):
        table('text,label\n"Good" film,a', strict=True)
    assert table('text\tlabel\n"Good" film\ta', strict=True)[1] == ['"Good" film', "a"]


@pytest.mark.parametrize(
    ("text", "cells"), [("a.jpg 3", ["a.jpg", "3"]), ("my cat.jpg", ["my cat.jpg"])]
)
def test_spaces_separate_cells_only_where_nothing_else_does(text, cells):
    def score(rows):
        return sum(it.endswith(".jpg") for it in rows[0].cells), len(rows[0].cells)

    assert parse_table(text, "t.txt", score, or_spaces=True) == [(1, cells)]
