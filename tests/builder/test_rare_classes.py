"""Data in which one class is the rule, as for a model of defects, or that shows few classes."""

import numpy as np
import pytest

from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from tests.builder.data.projects import BLUE, GREEN, RED, colour_graph, lay, project
from tests.builder.detectors import checked


def parts_project(folder, defects, **table):
    """A part is good if it is bright. The model is wrong about every fifth good one."""
    good = {f"parts/{i}.png": ((160 if i % 5 else 100) + i // 5, 9, 9) for i in range(100)}
    bad = {f"parts/bad{i}.png": (30 + i, 9, 9) for i in range(defects)}
    rows = [f"{it},{'good' if it in good else 'bad'}" for it in good | bad]
    lay(folder, good | bad | {"parts.csv": "\n".join(rows)})
    graph = colour_graph(np.array([[10.0, 0], [0, 0], [0, 0]]), np.array([-5.0, 0]))
    return project(folder, graph, labels=["good", "bad"], evaluation="parts.csv", **table)


@pytest.mark.parametrize("defects", [0, 4])
def test_a_setting_that_calls_every_part_good_is_not_advised(tmp_path, defects):
    assert checked(parts_project(tmp_path, defects)).reference.spec.image.range == (0, 1)


def test_a_wrong_setting_is_still_found(tmp_path):
    with pytest.raises(InputError, match=r'color = "rgb"'):
        checked(parts_project(tmp_path, 4, input={"color": "bgr"}))


def drafted(folder, defects):
    parts_project(folder, defects)
    options = {"data": folder / "parts.csv", "labels": folder / "names.txt"}
    return write_draft(folder / "model.onnx", folder / "draft.toml", **options)


def test_init_tells_nothing_from_good_parts_alone(tmp_path):
    assert drafted(tmp_path, 0).unset == ("resize", "color", "range")


def test_init_does_not_pick_a_setting_that_calls_every_part_good(tmp_path):
    assert drafted(tmp_path, 4).unset == ()
    answer = checked(tmp_path / "draft.toml").reference.predict
    labels = [answer((tmp_path / f"parts/{it}.png").read_bytes())[0].label for it in ("1", "bad1")]
    assert labels == ["good", "bad"]


def test_half_right_on_two_of_many_classes_is_far_from_chance(tmp_path):
    colours = {
        f"set/{n}/{i}.png": it if i % 2 else BLUE
        for n, it in enumerate([RED, GREEN])
        for i in range(8)
    }
    lay(tmp_path, colours)
    job = checked(project(tmp_path, colour_graph(10 * np.eye(3, 9)), labels=None, evaluation="set"))
    assert sorted(set(job.truths.classes)) == [0, 1]
