"""Masks on a real agent, and on a video."""

import av
import numpy as np
import pytest
from faster_coco_eval import COCO
from faster_coco_eval.core import mask as coco

from edgefleet.rehearsing import watch
from edgefleet_builder import build
from edgefleet_common.errors import InputError
from tests.builder.segmenters import LABELS, instances, project, semantic
from tests.support.processes import OPERATOR, call, call_json

pytestmark = pytest.mark.slow

CAMERA = '[cameras.belt]\nsource = "unused"\nmodel = "test"\nclasses = ["blue"]\n'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))


def test_deeplab_goes_from_init_to_a_device(site, agent_process, test_data, tmp_path):
    spec, out, data = tmp_path / "model.toml", tmp_path / "release", test_data / "coco_masks"
    (model := tmp_path / "scene.tflite").symlink_to(test_data / "models/deeplabv3_257_float.tflite")
    call(OPERATOR, "init", model, "--data", data, "--out", spec)
    report = call_json(OPERATOR, "build", spec, "--target", "cpu", "--out", out)
    assert (report["reference"]["metric"], report["reference"]["score"] > 30) == ("mIoU", True)
    agent_process.start()
    site.await_online("one")
    site.client.publish(out)
    assert site.roll_out("1.0.0", model="scene")["state"] == "completed"

    truth = COCO(str(data / "instances.json"))
    person = max(truth.loadAnns(truth.getAnnIds(catIds=[1])), key=lambda it: it["area"])
    photo = data / "images" / truth.imgs[person["image_id"]]["file_name"]
    reply = agent_process.post(photo.read_bytes(), "scene")
    first, *_, last = reply.json()["predictions"]
    assert (first["label"], last["label"]) == ("person", "background")
    assert len(reply.content) < 20_000
    found, wanted = coco.decode(first["mask"]) > 0, truth.annToMask(person) > 0
    assert (found & wanted).sum() > 0.75 * (found | wanted).sum()


def blue_comes_and_goes(path):
    """A large red block stays, and a small blue one is there in the second of three seconds."""
    with av.open(path, "w") as video:
        stream = video.add_stream("h264", 10, width=128, height=96)
        for number in range(30):
            pixels = np.full((96, 128, 3), 110, np.uint8)
            pixels[8:88, 8:56] = 200, 60, 50
            pixels[32:64, 80:112] = (50, 60, 200) if 10 <= number < 20 else 110
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode(None))
    return path


def test_a_camera_counts_objects_and_follows_classes(tmp_path):
    video, config = blue_comes_and_goes(tmp_path / "belt.mp4"), tmp_path / "agent.toml"
    for name, model, labels in (("objects", instances(), LABELS[1:]), ("map", semantic(), LABELS)):
        build(project(tmp_path, model, labels), ["cpu"], tmp_path / name)
    config.write_text(CAMERA + "zones.right.points = [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]")
    events = watch(tmp_path / "objects", video, config, out=tmp_path / "drawn.mp4")["events"]
    assert (events[0]["type"], events[0]["label"]) == ("entered", "blue")
    with av.open(tmp_path / "drawn.mp4") as drawn:
        frames = [it.to_image() for it in drawn.decode(video=0)]
    assert np.abs(np.subtract(frames[17].getpixel((96, 52)), (50, 60, 200))).max() > 40
    with pytest.raises(InputError, match="gives no boxes"):
        watch(tmp_path / "map", video, config)
    config.write_text(CAMERA + 'states.load.debounce = "0.3s"')
    events = watch(tmp_path / "map", video, config)["events"]
    assert [(int(it["time"]), it["label"]) for it in events] == [(1, "blue"), (2, None)]
