"""The worked examples of steps, with the real models that their specs name."""

import json
import shutil

import pytest
from PIL import Image

import edgefleet
from edgefleet.demo.resnet18 import write_resnet18
from tests.support.checkout import PROJECT
from tests.support.processes import OPERATOR, call

pytestmark = pytest.mark.slow
ZEBRA, DOG, UMBRELLA = "000000000034.jpg", "000000000074.jpg", "000000000036.jpg"


@pytest.fixture
def example(tmp_path, test_data):
    def prepare(name):
        folder = shutil.copytree(PROJECT / "examples" / name, tmp_path / name)
        shutil.copy(test_data / "models/yolox_nano.onnx", folder)
        shutil.copy(test_data / "coco/classes.txt", folder / "coco.txt")
        (folder / "photos").mkdir()
        for photo in (ZEBRA, DOG, UMBRELLA):
            shutil.copy(test_data / "coco/images" / photo, folder / "photos")
        return folder

    return prepare


def build_and_run(folder, picture, *options):
    said = call(OPERATOR, "build", folder / "model.toml", "-t", "cpu", "-o", folder / "out").stdout
    assert "end-to-end agreement" in said
    answers = call(OPERATOR, "run", folder / "out", picture, "--json", *options).stdout
    return json.loads(answers)[0]["predictions"]


def test_the_chain_names_the_kind_of_each_animal(example, test_data):
    folder = example("chain")
    write_resnet18(folder / "resnet18.onnx")
    shutil.copy(test_data / "photos/labels.txt", folder / "imagenet.txt")
    found = build_and_run(folder, folder / "photos" / ZEBRA)
    assert (found[0]["label"], found[0]["species"][0]["label"]) == ("zebra", "zebra")


def test_tiles_find_a_zebra_that_the_whole_picture_hides(example):
    folder, wide = example("tiling"), Image.new("RGB", (3840, 2160), (110, 130, 80))
    wide.paste(Image.open(folder / "photos" / ZEBRA).resize((160, 106)), (2500, 1000))
    wide.save(folder / "wide.jpg", quality=95)
    (zebra,) = (it for it in build_and_run(folder, folder / "wide.jpg") if it["label"] == "zebra")
    assert zebra["box"] == pytest.approx([2500, 1005, 2610, 1100], abs=12)
    alone = edgefleet.Pipeline.open(folder / "out").program.main
    assert "zebra" not in [it.label for it in alone.predict((folder / "wide.jpg").read_bytes())]


def test_the_python_steps_keep_people_and_add_their_distance(example, test_data):
    folder = example("python_step")
    (person,) = build_and_run(folder, folder / "photos" / UMBRELLA, "--allow-code")
    assert (person["label"], 1 < person["metres"] < 3) == ("person", True)
    (config := folder / "agent.toml").write_text(
        "[cameras.door]\nsource = 'x'\nmodel = 'people'\n"
        "[cameras.door.lines.exit]\npoints = [[0.72, 0], [0.72, 1]]"
    )
    video = test_data / "video/visitors.mp4"
    watch = ("watch", folder / "out", video, "--config", config, "--fps", 5, "--allow-code")
    events = json.loads(call(OPERATOR, *watch, "--json").stdout)["events"]
    assert [it["type"] for it in events] == ["crossed"] * 6
