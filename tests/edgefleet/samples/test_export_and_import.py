"""Samples go out to training and labelling tools, and their labels come back."""

import json
import re
import shutil
import zipfile
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
import yaml

from edgefleet import export_samples, import_labels
from edgefleet.samples import building
from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.field import used, with_fetched
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.sample_index import SUMMARY
from edgefleet_targets.inputs.text import encode_text
from edgefleet_targets.tasks import ORIENTED, Prediction, masks
from tests.support.marks import slow
from tests.support.releases import MODEL
from tests.support.samples import Sender, scene
from tests.support.site import Site

CLASSES = ["red", "green", "blue"]
BLOB = np.zeros((64, 96), bool)
BLOB[10:30, 20:50] = BLOB[28:40, 45:60] = True
BOX, MOVED = (20.0, 10.0, 60.0, 40.0), (5.0, 6.0, 30.0, 50.0)
TURNED = ((30.0, 10.0), (62.0, 34.0), (53.0, 46.0), (21.0, 22.0))
THINGS = {
    "boxes": ("detection", {}, {"box": BOX}),
    "turned": ("detection", {"decoder": ORIENTED}, {"box": (21, 10, 62, 46), "corners": TURNED}),
    "poses": ("pose", {}, {"box": BOX, "keypoints": ((25, 15, 1), (0, 0, 0), (50, 35, 1))}),
    "masks": ("segmentation", {"decoder": "yolov8"}, {"box": BOX, "mask": masks.from_pixels(BLOB)}),
    "pixels": (
        "segmentation",
        {"decoder": "nchw", "options": {"background": -1}},
        {"mask": masks.from_pixels(BLOB)},
    ),
}


@pytest.fixture(scope="module")
def sender(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("samples"), broker="embedded")
    site.publish("1")
    yield Sender(site, labels={"site": "north"})
    site.close()


@pytest.fixture
def client(sender):
    yield sender.site.client
    sender.site.client.delete_samples(MODEL, everything=True)


def _as(monkeypatch, client, task, output=(), input_kind="pictures"):
    found = {"task": task, "input_kind": input_kind, "output": dict(output), "classes": CLASSES}
    monkeypatch.setattr(client, "model_task", lambda model: found)


def _read(path, role, task="classification"):
    spec = Spec(name="m", version="1", source="", task=task, data=Data(str(path), str(path)))
    return read_dataset(spec, Path(path), role, Path(path)).samples


def _labels(client):
    return {it["id"]: it["label"] for it in client.samples(MODEL)}


def _names(client):
    return {key: it and [one["label"] for one in it] for key, it in _labels(client).items()}


def test_an_export_divides_by_split_keeps_odd_names_safe_and_follows_the_server(
    sender, client, tmp_path, monkeypatch
):
    odd = ["red", "Red", "../../up", "/etc", "nul", "a\nb", "x" * 190, "green"]
    sent = {sender.send(scene(n)).id: odd[n % 8] for n in range(20)}
    unlabelled = [sender.send(scene(n)).id for n in range(20, 24)]
    client.label_samples(MODEL, {key: [{"label": it}] for key, it in sent.items()})
    client.reject_samples(MODEL, unlabelled[:1])
    splits, out = {it["id"]: it["split"] for it in client.samples(MODEL)}, tmp_path / "a/b/out"

    real, calls = client.sample_file, iter(range(100))

    def cut(*which):
        if next(calls) == 10:
            raise EdgefleetError("The link is down.")
        return real(*which)

    monkeypatch.setattr(client, "sample_file", cut)
    with pytest.raises(EdgefleetError):
        export_samples(client, MODEL, out)
    with pytest.raises(InputError, match="cut short"):
        _read(out, "evaluation")
    done = export_samples(client, MODEL, out)
    assert (done["samples"], done["unlabelled"], done["downloaded"]) == (23, 3, 13)
    assert {it.parents[2] for it in tmp_path.rglob("*.png")} == {out}
    assert len({it.parent.name.lower() for it in out.glob("[tv]*/*/*.png")}) == len(odd)
    held_out = {key: it for key, it in sent.items() if splits[key] != "train"}
    assert {it.name[-20:-4]: it.label for it in _read(out, "evaluation")} == held_out != {}
    assert {splits[it.name[-20:-4]] for it in _read(out, "calibration")} == {"train"}
    assert "export_samples" in str(client.audit())

    first, second, *_ = sent
    client.label_sample(MODEL, first, [{"label": "blue"}])
    before = _labels(client)
    assert import_labels(client, MODEL, out)["labelled"] == 0
    assert _labels(client) == before
    client.delete_samples(MODEL, [second])
    assert export_samples(client, MODEL, out)["downloaded"] == 0
    assert [it.parent.name for it in out.rglob(f"{first}*")] == ["blue"]
    assert not any(second in it.name for it in out.rglob("*"))

    (out / "train/green").mkdir(exist_ok=True)
    shutil.move(next(out.rglob(f"{unlabelled[1]}*")), out / "train/green")
    with pytest.raises(InputError, match="has been edited"):
        export_samples(client, MODEL, out)
    with pytest.raises(InputError, match="something else"):
        export_samples(client, MODEL, tmp_path)
    assert import_labels(client, MODEL, out, tool="Ann")["labelled"] == 1
    told = client.sample(MODEL, unlabelled[1])
    assert (told["label"][0]["label"], told["label_source"], told["label_tool"]) == (
        "green",
        "import",
        "Ann",
    )


def test_class_prelabels_become_labels_only_once_a_person_has_looked(sender, client, tmp_path):
    ids = [sender.send(scene(n)).id for n in range(4)]
    export_samples(client, MODEL, out := tmp_path / "out")
    assert {it.label for it in _read(out, "evaluation")} == {None}
    with pytest.raises(InputError, match="predictions, and not labels"):
        import_labels(client, MODEL, out / "prelabels/cvat.xml", reviewed=True)
    for untouched in (out, out / "prelabels/label-studio.json"):
        assert import_labels(client, MODEL, untouched, reviewed=True)["labelled"] == 0

    tasks = json.loads((out / "prelabels/label-studio.json").read_text())
    (task,) = (it for it in tasks if ids[0] in it["data"]["image"])
    assert (out / task["data"]["image"].partition("?d=")[2]).is_file()
    task["annotations"] = [{"result": task["predictions"][0]["result"]}]
    task["data"]["image"] = f"/data/upload/3/1a2b3c4d-{ids[0]}.png"
    (tmp_path / "studio.json").write_text(json.dumps(tasks))
    assert import_labels(client, MODEL, tmp_path / "studio.json")["labelled"] == 1

    cvat = _through_cvat(out)
    cvat.find(f"image[@name='{ids[1]}.png']/tag").attrib.update(label="Blue", source="manual")
    cvat.write(tmp_path / "annotations.xml")
    with pytest.raises(InputError, match="own predictions"):
        _read(tmp_path / "annotations.xml", "evaluation")
    done = import_labels(client, MODEL, tmp_path / "annotations.xml")
    assert (done["labelled"], done["unchanged"], len(done["passed_over"])) == (1, 1, 2)
    assert _names(client) == dict(zip(ids, (["red"], ["blue"], None, None), strict=True))

    rows = f"id;label\n{ids[2]};green\n{ids[3]};purple\n{'0' * 16};red\n"
    (table := tmp_path / "mine.csv").write_text(rows)
    reasons = [it["reason"] for it in import_labels(client, MODEL, table)["passed_over"]]
    assert ["No sample" in reasons[0], "no class 'purple'" in reasons[1]] == [True, True]
    assert import_labels(client, MODEL, table, new_classes=True)["labelled"] == 1
    assert [_names(client)[it] for it in ids[2:]] == [["green"], ["purple"]]


def _through_cvat(out):
    """CVAT keeps none of a file's `meta`, and marks each shape as being from a file."""
    tree = ElementTree.parse(out / "prelabels/cvat.xml")
    tree.find("meta").clear()
    for shape in tree.findall("image/*"):
        shape.set("source", "file")
    return tree


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("masks", "coco"),
        ("boxes", "yolo"),
        *(slow(it, "coco") for it in THINGS if it != "masks"),
        *(slow(it, "yolo") for it in ("turned", "poses")),
    ],
)
def test_placed_labels_survive_the_way_out_and_back(
    sender, client, tmp_path, monkeypatch, kind, form
):
    task, output, place = THINGS[kind]
    _as(monkeypatch, client, task, output)
    truth = (Prediction(2, "blue", 1.0, **place),)
    said = (Prediction(1, "green", 0.8, **place),)
    ids = [sender.send(scene(n), task=task, predictions=said, truth=truth).id for n in range(6)]
    partly = sender.send(scene(6), task=task, predictions=said, truth=(Prediction(0, "red", 1),))
    done = export_samples(client, MODEL, out := tmp_path / "out", form=form)
    assert (done["unlabelled"], done["partly_labelled"]) == (1, 1)
    by_index = _read(out, "evaluation", task)
    assert {(it.boxes[0].label, len(it.boxes)) for it in by_index} == {("blue", 1)}

    (out / SUMMARY).unlink()  # As another tool would read it.
    (out / "samples.ndjson").unlink()
    box = _read(out / "data.yaml" if form == "yolo" else out, "evaluation", task)[0].boxes[0]
    assert np.multiply(box.corners, (96, 64) * 2) == pytest.approx(place.get("box", BOX), abs=0.01)
    client.label_samples(MODEL, dict.fromkeys(ids, ()))
    assert import_labels(client, MODEL, out)["labelled"] == len(ids)
    (back,) = msgspec.convert(_labels(client)[ids[0]], list[Prediction])
    assert (back.label, back.mask) == ("blue", place.get("mask"))
    for key in place.keys() - {"mask"}:
        got, wanted = (np.array(it, float) for it in (getattr(back, key), place[key]))
        got, wanted = (it[:, :2] if key == "keypoints" else it for it in (got, wanted))
        assert np.sort(got, axis=0) == pytest.approx(np.sort(wanted, axis=0), abs=0.01)

    returned = tmp_path / "returned.xml"
    if kind == "poses":
        document = json.loads((out / "prelabels/cvat-keypoints.json").read_text())
        (returned := tmp_path / "returned.json").write_text(json.dumps(document | {"info": {}}))
    else:
        _through_cvat(out).write(returned)
    assert import_labels(client, MODEL, returned)["labelled"] == 0
    assert import_labels(client, MODEL, returned, reviewed=True)["labelled"] == 1
    (back,) = msgspec.convert(_labels(client)[partly.id], list[Prediction])
    assert (back.label, back.mask) == ("green", place.get("mask"))
    assert back.box == (pytest.approx(place["box"], abs=0.05) if "box" in place else None)


def test_renamed_files_and_reordered_classes_are_matched(sender, client, tmp_path, monkeypatch):
    _as(monkeypatch, client, "detection")
    said = (Prediction(1, "green", 0.8, BOX),)
    sent = [sender.send(scene(n), task="detection", predictions=said) for n in range(4)]
    moved, untouched = (
        f"0 {17.5 / 96} {28 / 64} {25 / 96} {44 / 64}",
        f"1 {40 / 96} {25 / 64} {40 / 96} {30 / 64}",
    )
    with zipfile.ZipFile(archive := tmp_path / "export.zip", "w") as file:
        file.writestr("data.yaml", yaml.safe_dump({"train": "train", "names": CLASSES[::-1]}))
        file.writestr(f"train/labels/{sent[0].id}_png.rf.{'ab' * 16}.txt", moved)
        file.writestr("train/images/frame_000001.png", sent[1].data)
        file.writestr("train/labels/frame_000001.txt", "")
        file.writestr(f"train/labels/{sent[2].id}.txt", untouched)
        file.writestr(f"train/images/{sent[3].id}.png", sent[3].data)
    assert import_labels(client, MODEL, archive, dry_run=True)["labelled"] == 2
    assert set(map(str, _labels(client).values())) == {"None"}
    import_labels(client, MODEL, archive)
    assert [_names(client)[it.id] for it in sent] == [["blue"], [], None, None]
    assert _labels(client)[sent[0].id][0]["box"] == pytest.approx(MOVED, abs=0.01)


def test_texts_with_several_labels_or_none(sender, client, tmp_path, monkeypatch):
    _as(monkeypatch, client, "classification", {"multi_label": True}, "text")
    texts = {encode_text(f"Größe {n}\n"): CLASSES[: n % 3] for n in range(12)}
    fields = {"input_kind": "text", "suffix": ".json"}
    for data, names in texts.items():
        sender.send(data, truth=tuple(Prediction(0, it, 1) for it in names), **fields)
    new = sender.send(encode_text("Unknown"), **fields)
    export_samples(client, MODEL, out := tmp_path / "out")
    for sample in _read(out, "evaluation"):
        assert re.findall(r"\w+", str(sample.label)) == texts[sample.read()]
    (task,) = json.loads((out / "prelabels/label-studio.json").read_text())
    task["annotations"] = [{"result": [{"value": {"choices": ["blue", "red"]}}]}]
    (tmp_path / "studio.json").write_text(json.dumps([task]))
    assert import_labels(client, MODEL, out)["labelled"] == 0
    import_labels(client, MODEL, tmp_path / "studio.json")
    assert (task["data"]["text"], _names(client)[new.id]) == ("Unknown", ["blue", "red"])


def test_fleet_in_a_spec_takes_only_whole_labels_outside_train_and_marks_hidden_ones(
    sender, client, tmp_path, monkeypatch
):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    _as(monkeypatch, client, "detection")
    truths = (Prediction(0, "red", 1, BOX),), (), (Prediction(0, "red", 1),), None
    for n in range(32):
        sender.send(scene(n, form="BMP"), task="detection", truth=truths[n % 4], limits=("blur",))
    stored = client.samples(MODEL)
    usable = [it for it in stored if it["label"] == [] or "box" in str(it["label"])]

    def read(role, written):
        spec = Spec(
            name=MODEL, version="1", source="", task="detection", data=Data(**{role: written})
        )
        spec = with_fetched(
            spec, partial(building._fetch, client, None), Path(mkdtemp(dir=tmp_path))
        )
        return read_dataset(spec, tmp_path, role, tmp_path)

    data = read("evaluation", " Fleet: Site = north, rule=random")
    assert {*data.digests} == {it["sha256"] for it in usable if it["split"] != "train"}
    assert data.hidden == len(data.samples) > 0
    assert {*read("calibration", "fleet:").digests} == {
        it["sha256"] for it in stored if it["split"] == "train"
    }
    pin = used(data).source
    assert used(read("evaluation", pin)) == used(data)
    client.delete_samples(MODEL, [it["id"] for it in usable if it["sha256"] == min(data.digests)])
    assert [*tmp_path.rglob(f"{min(data.digests)}*")]
    with pytest.raises(InputError, match=r"changed since they were pinned|No sample"):
        used(read("evaluation", pin))
    assert not [*tmp_path.rglob(f"{min(data.digests)}*")]
    for written, words in (
        ("fleet:stie=north", "Did you mean site"),
        ("fleet:north", "no filter"),
        ("fleet:site=south", "No sample"),
        ("fleet:split=train", "not judged on the train"),
    ):
        with pytest.raises(InputError, match=words):
            read("evaluation", written)
    with pytest.raises(InputError, match="only as calibration or evaluation"):
        _read("fleet:", "evaluation")
