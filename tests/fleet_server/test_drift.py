import io
import itertools
import json
import random

import av
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from edgefleet_agent.serving.wire import File
from edgefleet_ota.summary import Summariser
from edgefleet_server.devices.inventory import find_device
from edgefleet_server.domain import drift
from edgefleet_server.domain.stats import stats_of
from edgefleet_targets.inputs import open_input
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.preprocess import Preprocessor
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tasks import Signals
from edgefleet_targets.tensors import TensorInfo
from tests.support.releases import make_release, picture
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

PREPARE = Preprocessor(size=(224, 224), resize="crop", crop_fraction=0.875)


def _window(looks, best=None):
    summariser = Summariser()
    for it in looks:
        summariser.add(Signals(best), it)
    return stats_of(summariser.summary())


def _scene(brightness, best=None):
    return _window([(random.gauss(brightness, 0.5), 40, 9) for _ in range(60)], best)


def _follow(windows, seconds=30, history=None, start=1):
    """What each window is found to be, and the history after the last."""
    found = []
    for at, window in enumerate(windows):
        history = drift.advance(history, "1", window, start + at * seconds)
        found.append(" ".join((*history.looks.found, *history.answers.found)))
    return found, history


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda it: it, ""),
        (lambda it: it / 30, "Its sound is quieter"),
        (lambda it: (it * 30).clip(-1, 1), "Its sound clips more"),
        (lambda it: np.convolve(it, np.ones(16, "f") / 4, "same"), "more muffled"),
    ],
)
def test_a_microphone_that_changes_is_told_in_words_of_sound(change, said):
    info, audio = TensorInfo("x", (4000,), "float32"), AudioSpec(sample_rate=8000, length=4000)
    spec = PipelineSpec(task="tensor", inputs=(info,), outputs=(), audio=audio, batch=0)
    given, noise = open_input(spec, [info], None), np.random.RandomState(0)

    def window(change=lambda it: it):
        summariser = Summariser()
        for _ in range(60):
            samples = change(noise.normal(0, noise.uniform(0.01, 0.05), 4000).astype("f"))
            summariser.add(Signals(), given.looks(given.prepare(given.decode(samples))), "sound")
        return stats_of(summariser.summary())

    *before, last = _follow([*(window() for _ in range(5)), window(change), window(change)])[0]
    assert not any(before)
    assert said in last
    assert bool(said) == bool(last)


@pytest.mark.slow
def test_each_camera_is_held_against_its_own_past_and_drift_rolls_nothing_back(site):
    agent = site.add(launch=ThreadWorker, heartbeat_seconds=0.1)
    site.deploy("1")

    def show(yard, door):
        for camera, level in (("yard", yard), ("door", door)):
            agent.dispatcher.ask(File(), picture((level, level // 2, 0)), camera)
        return site.alerts()

    def has_settled():
        with site.server.fleet.read() as work:
            pasts = [it.looks.scenes for it in find_device(work, "one").windows.values()]
        return len(pasts) == 2 and all(it and it[0].summarised >= drift.SETTLED for it in pasts)

    while not has_settled():
        assert [show(250, 60) for _ in range(20)] == [[]] * 20
    eventually(lambda: [show(60, 60) for _ in range(20)][-1] == ["drift"])
    assert "camera yard has changed. Its pictures are darker" in site.client.alerts()[0]["message"]
    eventually(lambda: [show(250, 60) for _ in range(20)][-1] == [])
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_fixed_camera_does_not_drift_as_people_come_and_go(test_data):
    with av.open(test_data / "video/visitors.mp4") as video:
        frames = (it.to_ndarray(format="rgb24") for it in video.decode(video=0))
        looks = [PREPARE.looks(*PREPARE.with_geometry(it)) for it in frames]
    windows = [_window(looks[at : at + 50]) for at in range(0, len(looks) - 50, 50)]
    assert len(windows) > 20
    assert set(_follow(windows * 2)[0]) == {""}


@pytest.mark.slow
def test_darkened_and_blurred_photos_drift_and_fresh_ones_do_not(test_data):
    def windows(paths, change=lambda image: image):
        looks = []
        for path in paths:
            change(Image.open(path).convert("RGB")).save(file := io.BytesIO(), "BMP")
            looks.append(PREPARE.looks(*PREPARE.with_geometry(file.getvalue())))
        return [_window(looks[at : at + 50]) for at in range(0, len(looks), 50)]

    photos = sorted(test_data.glob("photos/evaluation/*"))
    found, history = _follow(windows(photos))
    assert found == [""] * 16
    for word, change in (
        ("darker", lambda it: ImageEnhance.Brightness(it).enhance(0.5)),
        ("blurred", lambda it: it.filter(ImageFilter.GaussianBlur(2))),
    ):
        found, _ = _follow(windows(photos[:300], change), history=history, start=1000)
        assert [word in it for it in found] == [False] + [True] * 5


def test_dusk_is_learnt_on_the_first_day_and_a_slow_change_after_it_is_drift():
    day = [_scene(level) for level in (*[150] * 8, *range(150, 60, -3), *range(60, 150, 3))]
    found, history = _follow(day * 3, seconds=drift.DAY / len(day))
    assert set(found) == {""}
    fading = [_scene(level) for level in range(60, 10, -2)]
    assert "darker" in _follow(fading, history=history, start=4 * drift.DAY)[0][-1]


def test_lights_that_go_off_every_night_drift_once():
    day = [_scene(150)] * 12 + [_scene(10)] * 12
    found, _ = _follow(day * 3, seconds=drift.HOUR)
    assert [bool(it) for it, _ in itertools.groupby(found)] == [False, True, False]


def test_answers_are_judged_by_the_hour_once_a_day_is_known():
    usual, other = _scene(100, (0, 0.9)), _scene(100, (1, 0.9))
    found, history = _follow([usual] * 150, seconds=600)
    later = 150 * 600
    assert set(found + _follow([other] * 3 + [usual] * 20, 600, history, later)[0]) == {""}
    said = _follow([other] * 24, 600, history, later)[0][-1]
    assert drift.with_label(said, ["normal"]).startswith("Class 1 is 100%")
    assert drift.with_label(said, ["normal", "anomalous"]).startswith("'anomalous' is 100%")


def test_a_model_for_one_scene_drifts_sooner_and_never_learns_another():
    def found(levels, made_for):
        history = None
        for at, level in enumerate(levels):
            history = drift.advance(history, "1", _scene(level), 1 + 30 * at, made_for)
        return " ".join(history.looks.found)

    made_for = ((135, 165), (36, 44), (8, 10))
    dimmed, elsewhere = [150] * 6 + [120] * 2, [220] * 8
    assert found([150, 140, 160] * 4, made_for) == found(dimmed, ()) == found(elsewhere, ()) == ""
    assert "darker than in the scene that the model was made for" in found(dimmed, made_for)
    assert "brighter than in the scene" in found(elsewhere, made_for)


@pytest.mark.slow
def test_a_release_for_one_scene_says_so_and_alerts_on_a_device_that_sees_another(site):
    agent, path = site.add(launch=ThreadWorker, heartbeat_seconds=0.1), "cpu/manifest.json"
    folder = make_release(site.folder, "1")
    manifest = json.loads((folder / path).read_text())
    manifest["scores"]["scenes"], manifest["usual_looks"] = 1, [[200, 255], [0, 9], [0, 9]]
    (folder / path).write_text(json.dumps(manifest))
    assert site.client.publish(folder)["artifacts"][0]["scenes"] == 1
    started = site.start_rollout("1")
    assert "made smaller for one scene" in started["notices"][-1]
    site.wait(started)

    def alerts():
        for _ in range(20):
            agent.dispatcher.ask(File(), picture((60, 30, 0)), "yard")
        return site.alerts()

    eventually(lambda: alerts() == ["drift"])
    assert "darker than in the scene" in site.client.alerts()[0]["message"]
