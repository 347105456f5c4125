"""Rows as people save and send them."""

import numpy as np
import pytest

from edgefleet_common.errors import InputError
from edgefleet_targets.inputs.rows import to_table
from edgefleet_targets.rows.spec import RowsSpec, Usual
from edgefleet_targets.rows.tables import read_readings
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.regression import BANDS, Regression

WANTED = [[21.5, 1013.25], [-3.125, 998.0]]


def numbers(folder, text):
    (path := folder / "rows.csv").write_text(text, "utf-8")
    return read_readings(path).oldest_first().numbers(["temp", "pressure"]).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "temp,pressure\n21.5,1013.25\n-3.125,998\n",
        "\ufeffPressure;Temp\r\n1.013,25;21,5\r\n998;-3,125\r\n",
        'temp,pressure\n"21,5","1 013,25"\n"\u22123,125",998\n',
        "Pump 4, hall 2\n\ntemp\tpressure\tnote\nC\thPa\t\n21.5\t1,013.25\tok\n-3.125\t998\n",
        ",temp,pressure\n0,2.15e1,1013.25\n1,-3.125,998\nTotal,18.375,2011.25\n",
        "time;temp;pressure\n01.02.2026 00:00;-3,125;998\n31.01.2026 23:59;21,5;1013,25\n",
    ],
)
def test_a_table_is_read_however_it_was_saved(text, tmp_path):
    assert numbers(tmp_path, text) == WANTED


@pytest.mark.parametrize(
    ("header", "cells", "order"),
    [
        ("time", ["2026-01-01 00:02", *["2026-01-01 00:01"] * 2, "2026-01-01 00:00"], "3210"),
        ("Time,Date", ["00:01:00,02.01.2026", "23:59:00,01.01.2026", "23:58:00,1.1.2026"], "210"),
        ("time", ["1/14/2026 1:00 PM", "1/14/2026 12:00 PM", "1/13/2026 2:00 PM"], "210"),
        ("", ["2026-01-03", "2026-01-02", "2026-01-01"], "210"),
        ("time", ["12:02:00", "12:01:00", "12:00:00"], "210"),
        ("ts", ["2026-01-01T12:00+02:00", "2026-01-01T09:00Z", "2026-01-01T08:00-03:00"], "102"),
        ("time", ["01/03/2026", "02/02/2026", "03/01/2026"], "012"),  # Either way round.
        ("time", ["01:59", "02:00", "02:30", "02:01", "02:31"], "01234"),  # Summer time ends.
        ("time", ["86398", "86399", "0", "1"], "0123"),
        ("date,time", ["2026-01-01,2300", "2026-01-02,0", "2026-01-02,30"], "012"),
        ("time", ["3", "1", "4", "2", "5"], "13024"),
        ("quality", ["good", "average", "bad", "average", "Total"], "0123"),
        ("machine", ["left", "# It was oiled", "right", "Average"], "02"),
    ],
)
def test_rows_are_kept_and_come_oldest_first(header, cells, order, tmp_path):
    lines = [f"{header},temp,pressure", *(f"{it},{at},0" for at, it in enumerate(cells))]
    assert [row[0] for row in numbers(tmp_path, "\n".join(lines))] == list(map(int, order))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temp;pressure\n21;1,013\n", "line 2: .* decimals or thousands"),
        ("temp,pressure\n21.5,998\n22,\n", "line 3: the column 'pressure' is empty"),
        ("temp,pressure\n21.5,998\nNaN,3\n", "line 3: .* 'NaN', which is not a number"),
        ("temp,pressure\n21.5,998\n#N/A,3\n", "line 3: .* '#N/A', which is not a number"),
        ("temp,pressure\n21,5,998,5\n", "line 2, has 4 cells for 2 columns"),
        ("temp,temp,pressure\n1,2,3\n", "two columns named 'temp'"),
        ("temp,flow\n1,2\n", "no column 'pressure'"),
        ("21.5,998\n22,997\n", "a row of column names"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        numbers(tmp_path, text)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": 1}, "lacks 'b'"),
        ({}, "lacks 'a', 'b'"),
        ({"a": 1, "b": "2"}, "'b' should hold finite numbers"),
        ({"a": None, "b": 2}, "'a' should hold finite numbers"),
        ({"a": 10**400, "b": 2}, "'a' should hold finite numbers"),
        ({"a": [1, 2], "b": [3, 4]}, "has 2 values, and the model takes 1"),
        ([{"a": 1, "b": 2}] * 2, "2 rows, and the model takes 1"),
        ([1, 2], "Send a JSON object"),
        (np.zeros((2, 2)), "does not fit"),
    ],
)
def test_a_wrong_row_is_named(given, message):
    with pytest.raises(InputError, match=message):
        to_table(given, RowsSpec(columns=("a", "b")))


def test_other_units_are_unlike_and_another_day_is_not():
    celsius = Usual(20, 5)
    assert [celsius.is_unlike(Usual(*it)) for it in ((68, 9), (20, 0.5), (27, 3))] == [1, 1, 0]


def test_a_value_is_counted_by_its_band():
    task = Regression(OutputSpec(options={"usual": [[500, 50]]}), BANDS)
    usual, far = (task.signals(task.read_reply([it])).best for it in (510, 5000))
    assert (BANDS[usual[0]], BANDS[far[0]]) == ("usual", "far above usual")
    assert usual[1] > 0.9 > 0.1 > far[1]
