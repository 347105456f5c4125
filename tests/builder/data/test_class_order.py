"""How the classes in the data are matched with the outputs of the model."""

import numpy as np
import pytest

from edgefleet_common.errors import InputError
from tests.builder.data.exports import pair
from tests.builder.data.projects import (
    GREEN,
    NAMES,
    colour_graph,
    lay,
    opened,
)


def test_numbers_do_not_vouch_for_the_labels_and_names_take_no_offset(tmp_path):
    lay(tmp_path, pair(".") | {"n.csv": "a.png,1\nb.png,0", "w.csv": "a.png,blue\nb.png,red"})
    numbers, words = (
        opened(tmp_path, evaluation=it, data={"label_offset": 1}).truths
        for it in ("n.csv", "w.csv")
    )
    assert (numbers.classes, numbers.by_name) == ([2, 1], False)
    assert (words.classes, words.by_name) == ([2, 0], True)
    with pytest.raises(InputError, match="classes run from 0 to 2"):
        opened(tmp_path, evaluation="n.csv", data={"label_offset": 2})
    lay(tmp_path, {"n.csv": "a.png,1\nb.png,"})
    with pytest.raises(InputError, match=r"b\.png has no label"):
        opened(tmp_path, evaluation="n.csv")


def test_labels_from_the_data_are_in_the_order_that_the_model_shows(tmp_path):
    rows = "file,red,green,blue\na.png,0,0,1\nb.png,1,0,0\nc.png,0,1,0"
    lay(tmp_path, pair(".") | {"c.png": GREEN, "t.csv": rows})
    assert opened(tmp_path, labels=None, evaluation="t.csv").labels == NAMES
    alphabetical = colour_graph(10 * np.eye(3)[::-1])
    assert opened(tmp_path, alphabetical, labels=None, evaluation="t.csv").labels == NAMES[::-1]


def test_calibration_data_alone_can_name_the_classes(tmp_path):
    lay(tmp_path, pair(".") | {"c.png": GREEN, "t.csv": "b.png,a\nc.png,b\na.png,c"})
    assert opened(tmp_path, labels=None, data={"calibration": "t.csv"}).labels == ["a", "b", "c"]


def grader(folder, order):
    """Output i is highest where the red channel is at 20 times `order[i]`."""
    lay(folder, {f"d/{n}/a.png": (20 * n, 0, 0) for n in range(12)})
    levels = np.array([20 * int(it) / 255 for it in order])
    return colour_graph(np.outer([2000, 0, 0], levels), -1000 * levels**2)


def test_numbered_folders_are_ordered_by_the_models_answers(tmp_path):
    by_number = [str(n) for n in range(12)]
    job = opened(
        tmp_path, grader(tmp_path, by_text := sorted(by_number)), labels=None, evaluation="d"
    )
    assert (job.labels, job.truths.classes) == (by_text, list(range(12)))
    job = opened(tmp_path, grader(tmp_path, by_number), labels=None, evaluation="d")
    assert (job.labels, job.truths.classes) == ([], list(map(int, by_text)))
    with pytest.raises(InputError, match=r"as if the class folders .* were sorted as text"):
        opened(tmp_path, grader(tmp_path, by_text), labels=by_number, evaluation="d")
    with pytest.raises(InputError, match="answers fit neither"):
        opened(tmp_path, grader(tmp_path, ["0"] * 12), labels=None, evaluation="d")
