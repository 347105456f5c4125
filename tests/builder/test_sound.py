"""Models of sound, from their recordings to their answers."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.comparison.releases import compare_releases
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.draft import write_draft
from edgefleet_builder.spec.sound import audio_spec
from edgefleet_common.errors import InputError
from edgefleet_ota.release import read_release
from edgefleet_targets.tensors import TensorInfo
from tests.builder.environments import FREE_TARGETS
from tests.builder.models import write_spec
from tests.support import sounds
from tests.support.chains import skip_timing
from tests.support.marks import slow
from tests.support.processes import OPERATOR, call_json
from tests.support.sounds import AUDIO, pitch_project, tone, wav

OTHER_TARGETS = [name for name in FREE_TARGETS if name not in ("ethos-u65", "amd-gpu")]
TENSORFLOW = {"library": "tensorflow", "frame_length": 480, "frame_step": 320}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    skip_timing(monkeypatch)


@pytest.mark.parametrize("targets", [["x86-cpu"], slow(OTHER_TARGETS)])
def test_a_quantised_release_answers_files_of_any_length(tmp_path, targets):
    report = build(pitch_project(tmp_path), targets, out := tmp_path / "release")
    assert (report.reference.metric, report.reference.score) == ("top-1", 100)
    assert [it.reason for it in report.artifacts] == [None] * len(targets)
    assert report.artifacts[0].precision != "fp32" or len(targets) > 1
    assert "data:image/jpeg" in (out / "report.html").read_text()
    own = {it.read_bytes() for it in tmp_path.glob("[ce]*/**/*.wav")}
    for target, artifact in read_release(out).items():
        assert "input:sound" in artifact.manifest.requires
        known = {(out / it.path).read_bytes() for it in artifact.manifest.known_answer_files}
        assert len(known - own) == 8
        pipeline = edgefleet.Pipeline.open(out, target)
        song = sounds.encoded([tone("beep", 2, 44_100)] * 2, 44_100, "mp3")
        assert pipeline.predict(song)[0].label == "beep"
        assert pipeline.predict(tone("hum"))[0].label == "hum"
        first, second, *_ = pipeline.predict(wav(("hum", 2), ("whistle", 6)))
        assert (first.label, second.label) == ("whistle", "hum")
        assert first.score == pytest.approx(0.75, abs=0.05)
    (file := tmp_path / "song.mp3").write_bytes(song)
    (answer,) = call_json(OPERATOR, "run", out, file, "--draw", tmp_path / "song.png")
    assert answer["predictions"][0]["label"] == "beep"
    rows = np.asarray(Image.open(tmp_path / "song.png").convert("L"))[80:, 300:500].mean(axis=1)
    assert 1 - rows.argmax() / len(rows) == pytest.approx(
        11.4 / 40, abs=0.03
    )  # The band of 650 Hz.


@pytest.mark.slow
def test_a_model_of_waveforms_is_quantised_and_embeds_a_long_clip(tmp_path):
    pitches = np.outer(list(sounds.PITCHES.values()), np.arange(64)) * 2 * np.pi / sounds.RATE
    nodes = [
        helper.make_node("Conv", ["waveform", "filters"], ["bands"], strides=[7]),
        helper.make_node("Relu", ["bands"], ["positive"]),
        helper.make_node("ReduceMean", ["positive"], ["vector"], axes=[2], keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "bands",
        [helper.make_tensor_value_info("waveform", onnx.TensorProto.FLOAT, ("n", 1, "time"))],
        [helper.make_tensor_value_info("vector", onnx.TensorProto.FLOAT, ("n", 3))],
        [numpy_helper.from_array(np.sin(pitches)[:, None].astype("f"), "filters")],
    )
    spec = pitch_project(tmp_path)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, tmp_path / "model.onnx")
    for file in tmp_path.glob("calibration/*.wav"):
        file.write_bytes(
            wav((list(sounds.PITCHES)[int(file.stem) % 3], 0.1 * int(file.stem) - 4.5))
        )
    audio = {"sample_rate": sounds.RATE, "duration": 0.5}
    write_spec(spec, task="embedding", audio=audio, data={"calibration": "calibration"})
    report = build(spec, ["x86-cpu", "intel-cpu"], tmp_path / "release")
    assert [it.precision for it in report.artifacts if it.status == "passed"] == ["int8"] * 2
    (vector,) = edgefleet.Pipeline.open(tmp_path / "release").predict(wav(("whistle", 3)))
    assert vector.values[2] > 0.95


@pytest.mark.slow
def test_a_table_gives_several_labels_and_each_is_found_anywhere_in_a_clip(tmp_path):
    spec = pitch_project(tmp_path, "Sigmoid", data={"evaluation": "meta/clips.csv"})
    rows = ["filename,fold,labels"]
    for folder in ("audio", "meta"):
        (tmp_path / folder).mkdir()
    for n, pair in enumerate((("hum", "beep"), ("beep", "whistle"), ("quiet", "hum")) * 2):
        samples = np.append(tone(pair[0], 4, seed=n), tone(pair[1], 1, seed=n))
        (tmp_path / f"audio/{n}.flac").write_bytes(sounds.encoded(samples, 8000, "flac"))
        rows.append(f'{n}.flac,1,"{",".join(pair)}"')
    (tmp_path / "meta/clips.csv").write_text("\n".join(rows))
    reference = build(spec, ["cpu"], tmp_path / "release").reference
    assert (reference.metric, reference.score) == ("mAP", 100)


@pytest.mark.parametrize(
    ("audio", "advice"),
    [
        ({"sample_rate": 16_000}, "sample_rate = 8000"),
        slow({"htk": True}, 'mel_scale = "slaney"'),
        ({"n_mels": 64}, "Set n_mels"),
        ({"duration": 1}, "make 101 frames"),
        ({"library": None}, "needs `library`"),
        ({"features": None}, "needs features"),
        ({"sample_rate": None}, "needs the sample_rate"),
        ({"sample_rate": "?"}, r"leaves sample_rate under \[audio\] unset"),
        ({"hop_lenght": 80}, "Did you mean hop_length"),
        ({"fmax": 8000}, "half the sample_rate"),
        ({"sr": 8000}, "a second time"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_right_one(tmp_path, audio, advice):
    with pytest.raises(InputError, match=advice):
        build(pitch_project(tmp_path, audio=audio), ["cpu"], tmp_path / "release")


def test_recordings_need_the_table_for_sound(tmp_path):
    pitch_project(tmp_path)
    spec = write_spec(tmp_path / "model.toml", task="tensor", data={"evaluation": "evaluation"})
    with pytest.raises(InputError, match=r"holds sound. Add \[audio\]"):
        build(spec, ["cpu"], tmp_path / "release")


@pytest.mark.slow
def test_without_labels_the_last_release_shows_a_wrong_mel_scale(tmp_path):
    data = {"evaluation": "calibration"}
    build(pitch_project(tmp_path, data=data), ["cpu"], tmp_path / "old")
    spec = pitch_project(tmp_path, data=data, version="2", audio={"htk": True})
    build(spec, ["cpu"], tmp_path / "new")
    (comparison,) = compare_releases(spec, tmp_path / "new", [tmp_path / "old"])
    (fault,) = (it for it in comparison.checks if it.outcome == "fail")
    assert 'mel_scale = "slaney"' in fault.sentence


@pytest.mark.parametrize(
    ("shape", "table", "length", "time_first"),
    [
        ((15_600,), {}, 15_600, False),
        ((-1, -1), {"duration": 2.5}, 40_000, False),
        ((1, 128, 32), {"library": "librosa", "features": "log-mel"}, 16_000, False),
        ((1, 32, 128, 1), {"library": "librosa", "features": "log-mel"}, 16_000, True),
        ((1, 80, 3000), {"library": "whisper"}, 480_000, False),
        ((-1, 49, 20, 1), TENSORFLOW | {"features": "mfcc"}, 16_000, True),
    ],
)
def test_the_window_and_the_order_of_axes_come_from_the_model(shape, table, length, time_first):
    audio = audio_spec({"sample_rate": 16_000} | table, TensorInfo("x", shape, "float32"), Path())
    assert (audio.length, audio.time_first) == (length, time_first)


def test_init_leaves_unset_what_it_cannot_tell(tmp_path):
    pitch_project(tmp_path)
    wanted = ("sample_rate", "features", "library", "n_fft", "hop_length", "n_mels")
    for name, data in (("bare", None), ("unlabelled", tmp_path / "calibration")):
        result = write_draft(tmp_path / "model.onnx", tmp_path / f"{name}.toml", data=data)
        assert (result.task, result.unset) == ("classification", wanted)


@pytest.mark.slow
def test_init_finds_settings_that_work_with_labels(tmp_path):
    pitch_project(tmp_path)
    given = {"data": tmp_path / "evaluation", "labels": tmp_path / "labels.txt"}
    spec = tmp_path / "new.toml"
    assert write_draft(tmp_path / "model.onnx", spec, **given).unset == ()
    pipeline = open_job(spec, tmp_path, Progress()).reference
    assert [pipeline.predict(wav((it, 1)))[0].label for it in sounds.LABELS] == sounds.LABELS

    shutil.rmtree(tmp_path / "evaluation/hum")
    shutil.copytree(tmp_path / "evaluation/beep", tmp_path / "evaluation/hum")
    assert "library" in write_draft(tmp_path / "model.onnx", tmp_path / "no.toml", **given).unset


def test_a_model_with_an_open_length_and_a_fixed_batch_gets_its_duration(tmp_path):
    spec, model = pitch_project(tmp_path), sounds.pitch_model()
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    sizes[0].dim_value = model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 2
    sizes[3].dim_param = "frames"
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="set duration"):
        open_job(spec, tmp_path, Progress())
    write_spec(spec, task="classification", labels="labels.txt", audio=AUDIO | {"duration": 0.3})
    assert read_spec(spec).audio["duration"] == 0.3
    assert open_job(spec, tmp_path, Progress()).reference.predict(wav(("hum", 1)))[0].label == "hum"
