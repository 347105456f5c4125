"""Features as the training libraries compute them. Run in each one's own environment:

python sound_peers.py LIBRARY SAMPLES.npy OUT.npz
"""

import sys

import numpy as np

RATE = 16_000
# Each case is an `[audio]` table. Its keys are passed to the library under the same names.
CASES = {
    "librosa": {
        "defaults": {"features": "log-mel"},
        "speech": {"features": "log-mel", "n_fft": 400, "hop_length": 160, "n_mels": 40},
        "htk": {"features": "log-mel", "n_fft": 512, "win_length": 400, "n_mels": 32, "htk": True,
                "fmin": 60, "fmax": 7000, "center": False, "ref": "max"},
        "odd": {"features": "mel", "n_fft": 551, "hop_length": 220, "n_mels": 24, "power": 1,
                "window": "hamming", "pad_mode": "reflect"},
        "mfcc": {"features": "mfcc"},
    },
    "torchaudio": {
        "defaults": {"features": "log-mel", "n_mels": 64},
        "slaney": {"features": "log-mel", "n_fft": 1024, "win_length": 800, "n_mels": 32,
                   "f_min": 50, "mel_scale": "slaney", "norm": "slaney", "top_db": 60},
        "odd": {"features": "mel", "n_fft": 441, "n_mels": 24},
        "mfcc": {"features": "mfcc", "n_mels": 64, "n_mfcc": 13},
        "log_mels": {"features": "mfcc", "n_mels": 40, "n_mfcc": 13, "log_mels": True},
    },
    "tensorflow": {
        "yamnet": {"features": "log-mel", "frame_length": 400, "frame_step": 160,
                   "num_mel_bins": 64, "upper_edge_hertz": 7500, "log_offset": 0.001},
        "odd": {"features": "log-mel", "frame_length": 255, "frame_step": 128},
        "mfcc": {"features": "mfcc", "frame_length": 480, "frame_step": 320, "num_mel_bins": 40,
                 "lower_edge_hertz": 20, "upper_edge_hertz": 4000, "n_mfcc": 10},
    },
    "whisper": {"defaults": {}},
}  # fmt: skip


def librosa(samples, features, ref=None, rate=RATE, **keys):
    import librosa

    if features == "mfcc":
        return librosa.feature.mfcc(y=samples, sr=rate, **keys)
    mel = librosa.feature.melspectrogram(y=samples, sr=rate, **keys)
    return mel if features == "mel" else librosa.power_to_db(mel, ref=np.max if ref else 1.0)


def torchaudio(samples, features, top_db=None, n_mfcc=40, log_mels=False, **keys):
    import torch
    from torchaudio import transforms

    given = torch.from_numpy(samples)
    if features == "mfcc":
        return transforms.MFCC(RATE, n_mfcc, log_mels=log_mels, melkwargs=keys)(given).numpy()
    mel = transforms.MelSpectrogram(RATE, **keys)(given)
    return (mel if features == "mel" else transforms.AmplitudeToDB(top_db=top_db)(mel)).numpy()


def tensorflow(samples, features, frame_length, frame_step, log_offset=1e-6, n_mfcc=0, **keys):
    import tensorflow as tf

    magnitudes = tf.abs(tf.signal.stft(samples, frame_length, frame_step))
    weights = tf.signal.linear_to_mel_weight_matrix(
        num_spectrogram_bins=magnitudes.shape[-1], sample_rate=RATE, **keys
    )
    values = tf.math.log(magnitudes @ weights + log_offset)
    if features == "mfcc":
        values = tf.signal.mfccs_from_log_mel_spectrograms(values)[:, :n_mfcc]
    return values.numpy()


def whisper(samples):
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor()
    return extract(samples, sampling_rate=RATE, max_length=len(samples)).input_features[0]


if __name__ == "__main__":
    library, given, out = sys.argv[1:]
    compute, samples = globals()[library], np.load(given)
    np.savez(out, **{name: compute(samples, **keys) for name, keys in CASES[library].items()})
