"""MoveNet on a real agent, and on a video."""

import json

import numpy as np
import pytest
from PIL import Image

from edgefleet import build
from edgefleet_agent.samples.outgoing import WithheldError
from edgefleet_agent.sharing import Sharing
from tests.builder.poses import dots_project
from tests.support.processes import OPERATOR, call, call_json
from tests.support.workers import ThreadWorker

pytestmark = pytest.mark.slow

DOOR = """
[cameras.door]
source = "unused"
model = "poses"
max_fps = 3

[cameras.door.lines.exit]
points = [[0.72, 0], [0.72, 1]]
"""


def test_movenet_goes_from_init_to_a_device(site, agent_process, test_data, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    spec, out, data = tmp_path / "model.toml", tmp_path / "release", test_data / "coco_masks"
    (model := tmp_path / "poses.tflite").symlink_to(
        test_data / "models/movenet_lightning_quant.tflite"
    )
    call(OPERATOR, "init", model, "--data", data, "--out", spec)
    report = call_json(OPERATOR, "build", spec, "--target", "arm-litert", "--out", out)
    assert (report["reference"]["metric"], report["artifacts"][0]["drop"]) == ("OKS mAP", 0)
    agent_process.start("--stand-in", "arm-litert")
    site.await_online("one")
    site.client.publish(out)
    assert site.roll_out("1.0.0", model="poses")["state"] == "completed"

    listing = json.loads((data / "keypoints.json").read_bytes())
    person = max(listing["annotations"], key=lambda it: it["area"] * it["num_keypoints"] ** 3)
    (photo,) = (
        data / "images" / it["file_name"]
        for it in listing["images"]
        if it["id"] == person["image_id"]
    )
    (found,) = agent_process.post(photo.read_bytes(), "poses").json()["predictions"]
    true, got = np.reshape(person["keypoints"], (17, 3)), np.array(found["keypoints"])
    gaps = np.linalg.norm((true - got)[true[:, 2] > 0, :2], axis=1)
    assert (found["label"], np.median(gaps) < 0.1 * person["area"] ** 0.5) == ("person", True)
    call(OPERATOR, "run", out, photo, "--draw", drawn := tmp_path / "drawn.png")
    x, y = got[got[:, 2] > 0.3, :2].round().astype(int).T
    assert np.median(np.asarray(Image.open(drawn))[y, x]) == 255  # Each is a white dot.

    (config := tmp_path / "agent.toml").write_text(DOOR)
    video = test_data / "video/visitors.mp4"
    watched = call_json(OPERATOR, "watch", out, video, "--config", config, "--camera", "door")
    assert [it["time"] for it in watched["events"]] == pytest.approx(
        [18.7, 43.9, 68.9, 85.7, 118.6, 134.8], abs=1
    )


def test_a_model_of_one_pose_is_not_trusted_to_find_whom_to_blur(site, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    build(dots_project(tmp_path / "dots", name="dots", version="1"), "cpu", tmp_path / "out")
    sharing = Sharing(blur=("figure",))
    agent = site.add("one", launch=ThreadWorker, share_inputs=True, sharing=sharing)
    site.client.publish(tmp_path / "out")
    assert site.roll_out("1", model="dots")["state"] == "completed"
    picture = (tmp_path / "dots/evaluation/0.png").read_bytes()
    with pytest.raises(WithheldError, match="cannot find 'figure' to blur"):
        agent.device.outgoing.picture(picture, "door", "dots")
