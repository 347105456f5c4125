"""`python -m benchmarks.sound [features | speed | models]...`: sound beside the training libraries.

`record` writes the libraries' features of the tests' signal, for the tests to compare with.
The peers are installed into .venv/side/sound on first use.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.metrics import accuracy_score, average_precision_score
from threadpoolctl import threadpool_limits

import edgefleet
from benchmarks import sound_peers, spoken_digits
from benchmarks.peers import use_peers
from benchmarks.timing import interleaved_medians
from edgefleet.demo.script import OWN_TARGET
from edgefleet_targets.sound.decoding import decode_sound
from edgefleet_targets.sound.features import Features, mel_filters
from tests.builder.environments import framework
from tests.builder.models import write_spec
from tests.support import sounds

DATA, RATE = Path(os.environ["EDGEFLEET_TEST_DATA"]), sound_peers.RATE
HOMES = {"torchaudio": "pytorch", "whisper": "pytorch", "tensorflow": "tensorflow"}


def speech():
    return decode_sound((DATA / "audio/speech.wav").read_bytes(), RATE).samples


def of_peers(samples, folder):
    np.save(given := folder / "samples.npy", samples)
    for library in sound_peers.CASES:
        python = framework(HOMES[library]) if library in HOMES else sys.executable
        command = [python, "-B", "-P", sound_peers.__file__, library, given, folder / "out.npz"]
        if library == "torchaudio":  # Alone, because Transformers would import the others.
            needs_cuda = shutil.ignore_patterns("*.so")  # No transform uses these.
            shutil.copytree(spoken_digits.PEERS / library, folder / library, ignore=needs_cuda)
        path = {"librosa": spoken_digits.PEERS, "torchaudio": folder}.get(library, "")
        environment = os.environ | {"PYTHONPATH": str(path)}
        subprocess.run(command, check=True, capture_output=True, env=environment)
        yield from ((library, name, it) for name, it in np.load(folder / "out.npz").items())


def record(folder):
    found = {f"{library}-{name}": it for library, name, it in of_peers(sounds.signal(), folder)}
    np.savez_compressed(sounds.RECORDED, **found)


def features(folder):
    print("The largest error on speech.wav, and as a share of the features' range")
    for library, name, theirs in of_peers(samples := speech(), folder):
        audio = sounds.audio_of(library, sound_peers.CASES[library][name], samples.size)
        error = np.abs(Features(audio)(samples) - theirs).max()
        print(f"  {library:11}{name:9}{audio.features:8}{error:9.1e}{error / np.ptp(theirs):9.1e}")


def speed(folder):
    """librosa makes its filters at each call. A careful caller would keep them, as we do."""
    import librosa

    def with_kept_filters(samples, filters, **keys):
        return librosa.power_to_db(filters @ np.abs(librosa.stft(samples, **keys)) ** 2)

    print("Log-mel on one thread, ms: ours, librosa, librosa with its filters kept")
    for seconds, n_fft, hop, bands in ((1, 400, 160, 40), (10, 2048, 512, 128), (30, 400, 160, 80)):
        samples, keys = np.resize(speech(), seconds * RATE), {"n_fft": n_fft, "hop_length": hop}
        table = {"features": "log-mel", "n_mels": bands, **keys}
        audio = sounds.audio_of("librosa", table, samples.size)
        methods = {
            "ours": partial(Features(audio), samples),
            "librosa": partial(sound_peers.librosa, samples, **table),
            "kept": partial(with_kept_filters, samples, mel_filters(audio).astype("f"), **keys),
        }
        with threadpool_limits(1):
            ours, *theirs = interleaved_medians(methods, 60).values()
        ratios = "".join(f"{it:8.2f} ({it / ours:.1f}x)" for it in theirs)
        print(f"  {seconds:2} s, n_fft {n_fft:4}, {bands:3} bands{ours:8.3f}{ratios}")
    print("Decoding 1 s to 16 kHz, ms")
    for form, rate in (("wav", RATE), ("wav", 48_000), ("flac", 44_100), ("mp3", 44_100)):
        file = sounds.encoded(np.resize(speech(), rate), rate, form)
        (taken,) = interleaved_medians({"": partial(decode_sound, file, RATE)}, 60).values()
        print(f"  {form:5}{rate:6} Hz{taken:7.2f}")


def models(folder):
    (digits := folder / "digits").mkdir()
    files, names = spoken_digits.split(digits), spoken_digits.names()
    model = spoken_digits.trained(seed=0)
    spec = write_spec(digits / "model.toml", **spoken_digits.SPEC, source=str(model))
    _build(spec, [OWN_TARGET])
    import librosa

    session = onnxruntime.InferenceSession(model)
    inputs = (spoken_digits.librosa_input(librosa.load(it, sr=None)[0]) for it in files)
    said = [names[session.run(None, {"log_mel": it[None, None]})[0].argmax()] for it in inputs]
    score = 100 * accuracy_score([it.parent.name for it in files], said)
    print(f"  With librosa's features and scikit-learn's accuracy: {score:.3f}")

    spec, truths = sounds.yamnet_project(DATA, folder / "yamnet")
    model = edgefleet.Pipeline.open(_build(spec, ["cpu"])).program.main
    labels = sorted({it for each in truths.values() for it in each})
    outputs = (model.outputs(model.prepare(it.read_bytes())) for it in truths)
    scores = np.array([model.task.probabilities(it) for it in outputs])
    wanted = [[it in each for it in labels] for each in truths.values()]
    score = average_precision_score(wanted, scores[:, [*map(model.task.labels.index, labels)]])
    print(f"  With scikit-learn's average precision: {100 * score:.3f}")


def _build(spec, targets):
    report = edgefleet.build(spec, targets, out := spec.with_name("release"))
    source = report.reference
    print(f"{spec.parent.name}: {source.metric} on {source.samples} recordings, bytes, ms")
    print(f"  {'source':16}{source.score:8.3f}{source.bytes:9}{source.performance.p50_ms:7.3f}")
    for it in report.artifacts:
        if it.status != "passed":
            sys.exit(it.reason)
        figures = f"{it.score:8.3f}{it.bytes:9}{it.performance.p50_ms:7.3f}"
        print(f"  {it.target:10}{it.precision:6}{figures}", *it.notes)
    return out


if __name__ == "__main__":
    use_peers(spoken_digits.PEERS.name, spoken_digits.PACKAGES)
    for part in sys.argv[1:] or ("features", "speed", "models"):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[part](Path(scratch))
