"""Sound files as people have them, and files that ask too much."""

import sys

import numpy as np
import pytest

from edgefleet_common.errors import InputError, TooLargeError, UnavailableError
from edgefleet_targets.sound import decoding
from edgefleet_targets.sound.decoding import Sound, decode_sound, encode_wav, resampled
from tests.support.releases import picture
from tests.support.sounds import encoded


def sine(hertz, rate, seconds=1):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)).astype("f")


@pytest.mark.parametrize(
    ("form", "codec", "rate", "channels", "error"),
    [
        ("wav", "pcm_u8", 8000, 1, 0.02),
        ("wav", "pcm_s16le", 44_100, 2, 1e-3),
        ("wav", "pcm_s24le", 96_000, 6, 1e-3),
        ("wav", "pcm_f64le", 16_000, 1, 1e-6),
        ("wav", "pcm_mulaw", 8000, 1, 0.03),
        ("flac", None, 22_050, 2, 1e-3),
        ("mp3", None, 44_100, 2, 0.03),
        ("ipod", None, 48_000, 8, 0.05),
        ("ogg", None, 48_000, 1, 0.03),
    ],
)
def test_any_file_becomes_the_mean_of_its_channels(form, codec, rate, channels, error):
    rows = np.zeros((channels, rate), "f")
    rows[0] = rows[-1] = sine(440, rate)
    sound = decode_sound(encoded(rows, rate, form, codec), 16_000)
    assert sound.rate == 16_000
    assert 16_000 <= sound.samples.size < 16_400
    wanted = sine(440, 16_000) * min(1, 2 / channels)
    assert np.abs(sound.samples[:16_000] - wanted)[2000:-2000].max() < error


def test_a_tone_above_half_the_new_rate_does_not_fold_back():
    low, high = (Sound(sine(it, 48_000), 48_000).at_rate(16_000).samples for it in (7000, 8400))
    assert low[500:-500].std() == pytest.approx(0.5 / 2**0.5, rel=0.01)
    assert np.abs(high[500:-500]).max() < 1e-4


def test_a_stream_may_change_its_rate():
    pieces = [Sound(sine(440, rate), rate) for rate in (8000, 16_000, 44_100)]
    assert sum(it.size for it in resampled(pieces, 16_000)) == 48_000


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "takes sound"),
        (picture((1, 2, 3)), "takes sound"),
        (encode_wav(Sound(sine(440, 8000), 8000))[:30], "damaged"),
        (encode_wav(Sound(np.zeros(0, "f"), 8000)), "empty"),
        (encode_wav(Sound(np.full(99, np.nan, "f"), 8000), exact=True), "finite"),
        (encode_wav(Sound(np.full(99, 30_000, "f"), 8000), exact=True), "Scale them"),
        (encode_wav(Sound(np.zeros(99, "f"), 2)), "sample rate"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_no_sound_is_refused(data, complaint):
    with pytest.raises(InputError, match=complaint):
        decode_sound(data, 16_000)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encode_wav(Sound(sine(440, 8000), 8000)))
    with pytest.raises(InputError, match="takes sound"):
        decode_sound(b"ffconcat version 1.0\nfile other.wav\n")


def test_damage_costs_a_part_or_the_file_but_raises_nothing_else():
    random, outcomes = np.random.RandomState(0), set()
    for form in ("wav", "flac", "mp3", "ipod"):
        whole = encoded(sine(440, 16_000), 16_000, form)
        for _ in range(25):
            data = np.frombuffer(whole, np.uint8).copy()
            data[(random.rand(6) ** 3 * data.size).astype(int)] = random.randint(256, size=6)
            try:
                outcomes.add(bool(np.isfinite(decode_sound(data.tobytes(), 8000).samples).all()))
            except InputError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_small_file_that_unpacks_to_too_much_is_refused(monkeypatch):
    silence = encoded(np.zeros(601_000), 1000, "flac")
    with pytest.raises(TooLargeError, match="600 s"):
        decode_sound(silence, 1000)
    monkeypatch.setattr(decoding, "MAX_DECODED_VALUES", 10_000)
    with pytest.raises(TooLargeError, match="all its channels"):
        decode_sound(silence, 1000)
    monkeypatch.setattr(decoding, "MAX_PACKETS", 3)
    with pytest.raises(TooLargeError, match="packets"):
        decode_sound(silence, 1000)


def test_without_the_extra_it_says_which(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UnavailableError, match="extra `audio`"):
        decode_sound(b"")
