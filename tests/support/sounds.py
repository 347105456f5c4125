"""Made-up sounds, their files, and a small model that tells their pitch."""

import csv
import io
from pathlib import Path

import av
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgefleet_builder.spec.sound import audio_spec
from edgefleet_targets.sound.decoding import Sound, decode_sound, encode_wav
from edgefleet_targets.sound.features import Features
from edgefleet_targets.tensors import TensorInfo
from tests.builder.models import write_spec

RECORDED = Path(__file__).parents[1] / "device_targets/sound/of_libraries.npz"
CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ipod": "aac", "ogg": "libopus"}
RATE = 8000
PITCHES = {"hum": 300, "beep": 650, "whistle": 1400}
LABELS = [*PITCHES, "quiet"]
AUDIO = {"sample_rate": RATE, "features": "log-mel", "library": "librosa"}
AUDIO |= {"n_fft": 256, "hop_length": 80, "n_mels": 40}
SHAPE = (1, 1, 40, 51)  # Half a second.


def signal():
    """A chirp in a little noise, and then pure silence."""
    times = np.arange(3000) / 16_000
    noise = np.random.RandomState(0).standard_normal(times.size)
    chirp = 0.4 * np.sin(2 * np.pi * 15_000 * times**2) + 0.01 * noise
    return np.pad(chirp, (0, 1000)).astype(np.float32)


def audio_of(library, table, length):
    written = {"sample_rate": 16_000, "library": library, "length": length, **table}
    return audio_spec(written, TensorInfo("x", (1, -1, -1), "float32"), Path("spec"))


def tone(label, seconds=0.5, rate=RATE, seed=0):
    random, times = np.random.RandomState(seed), np.arange(round(seconds * rate)) / rate
    wave = np.sin(2 * np.pi * PITCHES.get(label, 0) * random.uniform(0.98, 1.02) * times)
    return (random.uniform(0.1, 0.5) * wave + 0.001 * random.randn(times.size)).astype(np.float32)


def wav(*parts, rate=RATE):
    """Each part is a label, with its seconds."""
    return encode_wav(Sound(np.concatenate([tone(*it, rate=rate) for it in parts]), rate))


def encoded(samples, rate, form, codec=None, layout=None):
    """`samples` has a row for each channel, or is one channel."""
    rows, file = np.atleast_2d(samples).astype(np.float32), io.BytesIO()
    layout = layout or {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(rows)]
    with av.open(file, "w", form) as out:
        stream = out.add_stream(codec or CODECS[form], rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(rows.T.reshape(1, -1).copy(), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        out.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def pitch_model(activation=None):
    """Matches a window's mean log-mel with each label's."""
    features = Features(audio_spec(AUDIO, TensorInfo("x", SHAPE, "float32"), Path()))
    rows = [(n, tone(it, seed=seed)) for n, it in enumerate(LABELS) for seed in range(1000, 1040)]
    given = np.array([[*features(it).mean(axis=1), 50] for _, it in rows], float)
    wanted = 10 * np.eye(len(LABELS))[[n for n, _ in rows]] - 5
    fitted = np.linalg.solve(given.T @ given + 2000 * np.eye(41), given.T @ wanted).astype("f")
    nodes = [
        helper.make_node("ReduceMean", ["log_mel"], ["means"], axes=[3]),
        helper.make_node("Flatten", ["means"], ["bands"]),
        helper.make_node("Gemm", ["bands", "w", "b"], ["logits"]),
        *([helper.make_node(activation, ["logits"], ["scores"])] if activation else []),
    ]
    graph = helper.make_graph(
        nodes,
        "pitch",
        [helper.make_tensor_value_info("log_mel", TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, (1, len(LABELS)))],
        [numpy_helper.from_array(fitted[:-1], "w"), numpy_helper.from_array(50 * fitted[-1], "b")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def pitch_project(folder, activation=None, **changes):
    """The path of a spec, beside its model and class folders of recordings at several rates."""
    for index in range(72):
        label, rate = LABELS[index % 4], (RATE, RATE, 16_000)[index % 3]
        place = folder / ("calibration" if index >= 48 else f"evaluation/{label}")
        place.mkdir(parents=True, exist_ok=True)
        samples = tone(label, 0.5 if index % 5 else 1.3, rate, index)
        (place / f"{index}.wav").write_bytes(encode_wav(Sound(samples, rate)))
    onnx.save(pitch_model(activation), folder / "model.onnx")
    (folder / "labels.txt").write_text("\n".join(LABELS))
    table = {"task": "classification", "labels": "labels.txt", "budget": {"max_drop": 5}}
    table["data"] = {"calibration": "calibration", "evaluation": "evaluation"}
    table["audio"] = AUDIO | changes.pop("audio", {})
    return write_spec(folder / "model.toml", **table | changes)


def yamnet_project(data, folder):
    """Spoken digits, tones, noise and silence, alone and one after another, with their labels."""
    folder.mkdir()
    random, digits = np.random.RandomState(0), sorted((data / "audio/digits").glob("*/*-9.wav"))
    times, truths = np.arange(16_000) / 16_000, {}
    makers = {
        "Speech": lambda: decode_sound(random.choice(digits).read_bytes(), 16_000).samples,
        "Sine wave": lambda: 0.3 * np.sin(2 * np.pi * random.uniform(200, 2000) * times),
        "White noise": lambda: random.normal(0, random.uniform(0.02, 0.2), times.size),
        "Silence": lambda: 0 * times,
    }
    for index in range(60):
        labels = random.choice([*makers], 1 + index % 2, replace=False).tolist()
        samples = np.concatenate([makers[it]() for it in labels]).astype(np.float32)
        (file := folder / f"{index}.wav").write_bytes(encode_wav(Sound(samples, 16_000)))
        truths[file] = labels
    with (folder / "clips.csv").open("w", newline="") as table:
        rows = [(it.name, ";".join(labels)) for it, labels in truths.items()]
        csv.writer(table).writerows([("file", "labels"), *rows])
    spec = {"source": str(data / "models/yamnet.tflite"), "task": "classification", "audio": {}}
    return write_spec(folder / "model.toml", **spec, data={"evaluation": "clips.csv"}), truths
