"""The example plugin, installed by pip, from a build to a device's answer."""

import io
import json
import shutil
import sys

import cv2
import numpy as np
import onnx
import pytest
import tomllib
from PIL import Image
from skimage.data import astronaut

from tests.builder.environments import ROOT, run
from tests.builder.models import Graph, write_spec
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json

PLUGIN = ROOT / "examples/plugin"


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """Variables under which a process has it, so that other tests do not."""
    folder = tmp_path_factory.mktemp("plugin")
    copy = shutil.copytree(PLUGIN, folder / "plugin")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "packages", copy)
    return {"PYTHONPATH": str(folder / "packages"), "EDGEFLEET_CACHE": str(folder / "cache")}


def stripes(text):
    """A line of eight places, in which a stripe of red, green or blue stands for its letter."""
    pixels = np.zeros((8, 8, 3), np.uint8)
    for place, letter in enumerate(text):
        pixels[:, place] = [230 * (letter == it) for it in "rgb"]
    Image.fromarray(pixels.repeat(4, axis=1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def stripe_reader():
    g = Graph()
    pooled = g.add("AveragePool", "pool", "image", kernel_shape=[8, 4], strides=[8, 4])
    places = g.add("Transpose", "places", g.add("Squeeze", "row", pooled, [2]), perm=[0, 2, 1])
    g.add("Add", "logits", g.add("MatMul", "mix", places, 20 * np.eye(3, 4, 1)), [6.0, 0, 0, 0])
    return g.model({"image": [1, 3, 8, 32]}, {"logits": [1, 8, 4]})


def test_a_task_comes_from_another_package(with_plugin, site, daemons, tmp_path):
    onnx.save(stripe_reader(), tmp_path / "reader.onnx")
    (tmp_path / "lines").mkdir()
    for number in range(24):
        text = np.random.default_rng(number).choice(list("rgb "), 8)
        (tmp_path / f"lines/{number}.png").write_bytes(stripes(text))
    init = ["init", tmp_path / "reader.onnx", "--out", tmp_path / "draft.toml"]
    assert call_json(OPERATOR, *init, env=with_plugin)["task"] == "ocr"

    def build(version, alphabet, **options):
        spec = tmp_path / "model.toml"
        spec.write_text(
            f'name = "test"\nversion = "{version}"\nsource = "reader.onnx"\ntask = "ocr"\n'
            f'data.calibration = "lines"\noutput.options.alphabet = "{alphabet}"'
        )
        targets = ["--target", "cpu", "--target", "arm-cpu"][: 4 if version == "1" else 2]
        return call(OPERATOR, "build", spec, *targets, "--out", tmp_path / version, **options)

    assert "the task 'ocr' is not supported" in build("1", "rgb", status=2).stderr
    build("1", "rgb", env=with_plugin)
    report = json.loads((tmp_path / "1/report.json").read_text())
    assert [(it["precision"], it["score"]) for it in report["artifacts"]] == [
        ("fp32", 100),
        ("int8", 100),
    ]

    agent = enrol(site, daemons, tmp_path, with_plugin)
    site.client.publish(tmp_path / "1")  # The server has no plugin.
    site.enrol("without")
    rollout = site.roll_out("1", model="test")
    assert (rollout["state"], rollout["counts"]) == ("completed", {"updated": 1, "skipped": 1})
    assert "needs the plugin with task-plugin:ocr" in site.member(rollout, "without")["reason"]
    (read,) = agent.post(stripes("rr rgb b"), "test").json()["predictions"]
    assert (read["label"], read["character_scores"]) == ("rrgbb", [1.0] * 5)

    # The server cannot judge a wrong alphabet. The device does, on the inputs that it has seen.
    for number in range(24):
        agent.post((tmp_path / f"lines/{number}.png").read_bytes(), "test").raise_for_status()
    build("2", "xyz", env=with_plugin)
    site.client.publish(tmp_path / "2")
    rollout = site.roll_out("2", model="test")
    assert "agreement with the old release was 0%" in site.member(rollout)["reason"]
    assert agent.post(stripes("bg"), "test").json()["predictions"][0]["label"] == "bg"


def enrol(site, daemons, folder, env):
    token, state = site.client.create_token()["token"], folder / "device"
    call(AGENT, "enroll", token, "--name", "one", "--state", state, env=env)
    agent = daemons(AgentProcess(state, env)).start()
    site.await_online("one")
    return agent


@pytest.mark.slow
def test_a_decoder_a_runtime_and_a_back_end_come_from_another_package(
    with_plugin, site, daemons, test_data, tmp_path
):
    changes = {
        "name": "test",
        "source": str(test_data / "models/yunet_n_dynamic.onnx"),
    }
    (tmp_path / "photos").mkdir()
    for side in (256, 384, 512):
        Image.fromarray(astronaut()[:side, :side]).save(tmp_path / f"photos/{side}.png")
    example = tomllib.loads((PLUGIN / "yunet.toml").read_text())
    spec = write_spec(tmp_path / "model.toml", **example | changes)
    build = ["build", spec, "--target", PLUGIN / "opencv.toml", "--out", tmp_path / "out"]
    assert "no decoder 'yunet'" in call(OPERATOR, *build, status=2).stderr
    report = call_json(OPERATOR, *build, env=with_plugin)
    assert abs(report["artifacts"][0]["drop"]) < 0.1
    manifest = json.loads((tmp_path / "out/opencv/manifest.json").read_text())
    assert manifest["tools"]["edgefleet-example"] == "1.0.0"

    agent = enrol(site, daemons, tmp_path, with_plugin)
    site.client.publish(tmp_path / "out")
    site.enrol("without")
    rollout = site.roll_out("1.0.0", model="test")
    assert (rollout["state"], rollout["counts"]) == ("completed", {"updated": 1, "skipped": 1})
    assert "needs the plugin with decoder:yunet" in site.member(rollout, "without")["reason"]
    assert "on opencv" in call(AGENT, "status", "--state", agent.folder, env=with_plugin).stdout
    Image.fromarray(astronaut()).save(file := io.BytesIO(), "PNG")
    (face,) = agent.post(file.getvalue(), "test").json()["predictions"]
    opencv = cv2.FaceDetectorYN.create(changes["source"], "", (512, 512), 0.6)
    x, y, width, height = opencv.detect(astronaut()[..., ::-1].copy())[1][0, :4]
    assert face["box"] == pytest.approx([x, y, x + width, y + height], abs=8)
