"""Label files, as tools and people write them."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_builder.data.labels import labels_in_text, names_in, read_labels
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import InputError
from tests.builder.data.projects import lay, opened
from tests.builder.models import write_spec

PETS = ["tabby cat", "dog", "fox"]
LABEL_MAP = """# Pets
item { name: "/m/1" id: 1 display_name: "tabby cat" }
item {
  id: 2
  name: 'dog'
  keypoints { id: 0 label: "nose" }
}
item { id: 3 name: "fox" }
"""


def read(folder, text, classes=None, name="labels.txt"):
    (folder / name).write_bytes(text.encode())
    return read_labels(folder / name, classes)


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufefftabby cat \r\ndog\r\nfox\r\n\r\n"),
        ("a.txt", "tabby cat\n\ndog\n\nfox\n"),
        ("a.txt", "0 tabby cat\n1 dog\n2 fox"),
        ("a.txt", "# pets\n2: fox\n\n0: tabby cat\n1: dog"),
        ("a.txt", "0\ttabby cat\n1\tdog\n2\tfox"),
        ("a.txt", "tabby cat 0\ndog 1\nfox 2"),
        ("a.txt", "{0: 'tabby cat',\n 1: 'dog',\n 2: 'fox'}"),
        ("a.txt", "# label:color_rgb:parts:actions\ntabby cat:1,2,3::\ndog:0,0,0::\nfox:::"),
        ("a.csv", '0,"tabby cat"\n1,dog\n2,fox'),
        ("a.csv", "index,mid,display_name\n0,/m/1,tabby cat\n1,/m/2,dog\n2,/m/3,fox"),
        ("a.csv", "id,name,\n0.0,tabby cat,\n1.0,dog,\n2.0,fox,"),
        ("a.csv", "0.0;tabby cat\n1.0;dog\n2.0;fox"),
        ("a.csv", "ClassId,SignName\n0,tabby cat\n1,dog\n2,fox"),
        ("a.json", '[[2, "fox"], [0, "tabby cat"], [1, "dog"]]'),
        ("a.json", '[["fox", 2], ["tabby cat", 0], ["dog", 1]]'),
        ("a.json", '{"idx_to_class": {"0": "tabby cat", "1": "dog", "2": "fox"}}'),
        ("a.yaml", "[{name: fox, label: 2}, {name: tabby cat, label: 0}, {name: dog, label: 1}]"),
        ("a.yaml", "[{name: dog, category_id: 1}, {name: tabby cat, id: 0}, fox]"),
        ("a.yaml", "nc: 3\nnames: [tabby cat, dog, fox]"),
        ("a.yaml", "dog: 1\nfox: 2\ntabby cat: 0"),
        ("a.json", '{"id2label": {"1": "dog", "0": "tabby cat", "2": "fox"}}'),
        ("a.json", '{"dog": 1, "fox": 2, "tabby cat": 0}'),
        ("a.json", '{"0": ["n01", "tabby cat"], "1": ["n02", "dog"], "2": ["n03", "fox"]}'),
    ],
)
def test_each_form_gives_the_same_names(tmp_path, name, text, classes):
    assert read(tmp_path, text, classes, name) == PETS


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("0 cat\n1 dog\n3 fox", None, ["cat", "dog", "2", "fox"]),
        ("0 cat\n1 dog\n3 fox", 3, ["cat", "dog", "fox"]),
        ("1 cat\n2 dog", 2, ["cat", "dog"]),
        ("1 cat\n2 dog", 3, ["0", "cat", "dog"]),
        ("1: cat\n2: dog\n4: fox", 4, ["cat", "dog", "2", "fox"]),
        ("cat\n\ndog\n\n", 3, ["cat", "1", "dog"]),
        ("cat\n\ndog\n\n", 2, ["cat", "dog"]),
        ("cat\n\ndog\n\nfox", 5, ["cat", "1", "dog", "3", "fox"]),
        (LABEL_MAP, 3, PETS),
        (LABEL_MAP, 4, ["0", *PETS]),
    ],
)
def test_gaps_keep_their_places_and_the_class_count_decides(tmp_path, text, classes, expected):
    assert read(tmp_path, text, classes) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["1 star", "2 stars", "3 stars"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["1 euro", "2 euro", "50 cent"],
        ["30 limit", "stop", "yield"],
        ["4:3", "16:9"],
        ["7", "3", "5"],
        ["class 0", "class 1"],
        ["[PAD]", "[CLS]"],
    ],
)
def test_a_number_that_belongs_to_a_name_is_kept(tmp_path, names):
    assert read(tmp_path, "\n".join(names), len(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\n\ndog", "line 2 is empty"),
        ("1 cat\n2 dog", "from 1, and nothing shows"),
        ("17 cat\n60 dog", "not clear whether the number"),
        ("0: cat\n1: dog\n1: fox\n3: hen", "'1: fox' has no number of its own"),
        ("0 cat\n1 dog\nfox", "'fox' has no number"),
        ("0: cat\n99999999: dog", "past the limit"),
        ("item { name: 'cat' }", "needs an id"),
        ("\n\n", "holds no class names"),
    ],
)
def test_a_file_with_two_readings_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_yaml_keeps_names_as_they_are_written(tmp_path):
    assert read(tmp_path, "names: [no, on, 007, 1.50]", name="a.yml") == ["no", "on", "007", "1.50"]


def test_mappings_are_read_either_way_round():
    assert names_in({"0": 0, "1": 1, "10": 2, "2": 3}) == ["0", "1", "10", "2"]
    assert names_in({0: 10, 1: 20}) == ["10", "20"]
    assert names_in({"0": "cat", "2": "dog"}) == ["cat", "1", "dog"]
    assert names_in({"cat": 0, "dog": 0}) == names_in("cat") == []


def test_lines_that_repeat_the_models_own_names_keep_their_numbers(tmp_path):
    names = ["1 euro", "2 cents", "3 pence"]
    config = {"model_type": "x", "architectures": ["XForImageClassification"]}
    lay(tmp_path, {"config.json": config | {"id2label": dict(enumerate(names))}})
    assert opened(tmp_path, labels=names).labels == names


def test_a_label_map_suits_an_ssd_that_counts_from_zero(tmp_path, test_data):
    lay(tmp_path, {"map.pbtxt": LABEL_MAP})
    source = str(test_data / "models/ssd_mobilenet_v1_quant.tflite")
    table = {"task": "detection", "labels": "map.pbtxt", "output": {"decoder": "ssd"}}
    spec = write_spec(tmp_path / "model.toml", source=source, **table)
    assert open_job(spec, tmp_path, Progress()).labels == PETS


def test_a_background_that_an_ssd_leaves_out_is_refused(tmp_path, test_data):
    lay(tmp_path, {"map.txt": "\n".join(["???", *(f"thing{it}" for it in range(90))])})
    source = str(test_data / "models/ssd_mobilenet_v1_quant.tflite")
    table = {"task": "detection", "labels": "map.txt", "output": {"decoder": "ssd"}}
    spec = write_spec(tmp_path / "model.toml", source=source, **table)
    with pytest.raises(InputError, match="91 labels, but the model gives 90 classes and no back"):
        open_job(spec, tmp_path, Progress())


def test_an_empty_line_in_a_packed_list_keeps_its_place():
    assert labels_in_text("cat\n\ndog\n", "model.tflite") == ["cat", "1", "dog"]


@given(st.lists(st.sampled_from([*"01 :,{}[]#\"'\n", "cat", "item {", "id", "name", "\n2 "])))
def test_any_text_gives_names_on_one_line_or_a_message(parts):
    with contextlib.suppress(InputError):
        assert all(name and "\n" not in name for name in labels_in_text("".join(parts), "a"))
