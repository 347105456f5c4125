"""A network for spoken digits, trained on librosa's features, and where the peers are installed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import sound_peers
from benchmarks.peers import use_peers
from tests.builder.environments import framework

PEERS = Path(sys.prefix, "side/sound")
PACKAGES = """
    audioread==3.1.0 decorator==5.3.2 librosa==0.11.0 llvmlite==0.50.0 numba==0.68.1 pooch==1.9.0
    soundfile==0.14.0 soxr==1.2.0 torchaudio==2.11.1
"""  # Beside those of the development extra.
RATE, FEATURES = 8000, {"features": "log-mel", "n_fft": 256, "hop_length": 80, "n_mels": 40}
MEAN, STD = -40, 20
SPEC = {
    "task": "classification",
    "labels": "labels.txt",
    "audio": {"sample_rate": RATE, "library": "librosa", **FEATURES, "mean": MEAN, "std": STD},
    "data": {"calibration": "train", "evaluation": "test"},
}
HELD_OUT = ("8", "9")  # Of each speaker's five takes of each digit.
COPIES = 8


def recordings():
    return sorted(Path(os.environ["EDGEFLEET_TEST_DATA"], "audio/digits").glob("*/*.wav"))


def names():
    return sorted({it.parent.name for it in recordings()})


def split(folder):
    """Writes the labels, and class folders under `train` and `test`. Returns those to test."""
    (folder / "labels.txt").write_text("\n".join(names()))
    for file in recordings():
        place = folder / ("test" if file.stem.endswith(HELD_OUT) else "train") / file.parent.name
        place.mkdir(parents=True, exist_ok=True)
        (place / file.name).symlink_to(file)
    return sorted((folder / "test").glob("*/*.wav"))


def librosa_input(samples):
    padded = np.pad(samples, (0, RATE))[:RATE]
    return (sound_peers.librosa(padded, rate=RATE, **FEATURES) - MEAN) / STD


def trained(seed):
    """The model's file, which is kept. None of Edgefleet's code for sound has a part in it."""
    use_peers(PEERS.name, PACKAGES)
    if (out := PEERS / f"digits-{seed}.onnx").exists():
        return out
    import librosa

    random, features, labels = np.random.default_rng(seed), [], []
    for file in (it for it in recordings() if not it.stem.endswith(HELD_OUT)):
        samples, _ = librosa.load(file, sr=RATE)
        for _ in range(COPIES):
            moved = np.pad(samples, (random.integers(RATE // 4), 0)) * 2 ** random.uniform(
                -1.5, 1.5
            )
            features.append(librosa_input(moved))
            labels.append(names().index(file.parent.name))
    with tempfile.TemporaryDirectory() as folder:
        np.savez(given := f"{folder}/samples.npz", features=np.array(features, "f"), labels=labels)
        script = Path(__file__).with_name("train_digits.py")
        command = [framework("pytorch"), "-P", script, given, str(seed), out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return out
