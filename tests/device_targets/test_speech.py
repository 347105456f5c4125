"""The rules of a transcriber that a made-up model would not show."""

from unittest.mock import Mock

import numpy as np
import pytest

from edgefleet_builder.spec.sound_libraries import LIBRARIES
from edgefleet_builder.transcription import known
from edgefleet_targets.sound.decoding import decode_sound
from edgefleet_targets.sound.features import Features
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.speech import window
from edgefleet_targets.speech.silence import has_voice, is_made_up, pause_in, steady_frames
from edgefleet_targets.speech.spec import Segment, SpeechSpec, Tokens
from edgefleet_targets.speech.subtitles import as_srt, as_vtt
from tests.support.speech import digits

AUDIO = AudioSpec(**LIBRARIES["whisper"], length=160_000)
END, TIME = 10, 20
TOKENS = Tokens(
    end=END, start=11, previous=12, transcribe=13, no_speech=14, first_time=TIME, suppressed=(9,)
)


class Script:
    """A decoder that prefers the tokens of each step in their order."""

    def __init__(self, steps):
        self._steps = iter(steps)

    def add(self, tokens):
        logits = np.zeros(TIME + 1501, np.float32)
        wanted = np.atleast_1d(next(self._steps))
        logits[wanted] = 90 - 20 * np.arange(wanted.size)
        return logits


def written(*steps):
    spec = SpeechSpec(audio=AUDIO, tokens=TOKENS, context=448)
    found = window.write(spec, Script(steps), [TOKENS.start], lambda: None)
    return [(it.start, it.tokens, it.end) for it in found.phrases], found.is_whole


def test_times_come_in_pairs_and_never_go_back():
    steps = (1, TIME + 99, TIME + 5), (TIME + 6, 9, 13, 2), (TIME + 5, TIME + 50)
    steps += (3, TIME + 10, TIME + 60), 4, END
    assert written(*steps) == ([(0.1, [2], 1.0), (1.2, [4], None)], True)


def test_a_loop_is_cut_after_its_first_round():
    assert written(TIME, 5, *[1, 2] * 100) == ([(0, [5, 1, 2], None)], False)
    assert written(TIME, *[1] * 9, END) == ([(0, [1] * 9, None)], True)


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_noise_is_steady_and_speech_as_loud_as_it_is_not(slope):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=AUDIO.length))
    noise = np.fft.irfft(spectrum / np.maximum(np.arange(spectrum.size), 200) ** slope)
    said = decode_sound((known.FOLDER / "door.opus").read_bytes(), 16_000).samples
    sound = (noise * said.std() / noise.std()).astype(np.float32)
    assert steady_frames(Features(AUDIO)(sound), AUDIO) == 1000
    sound[80_000 : 80_000 + said.size] += said
    assert 490 < steady_frames(Features(AUDIO)(sound), AUDIO) < 550


def test_a_window_ends_in_a_pause():
    sound = np.ones(160_000, np.float32)
    sound[10_000:20_000] = sound[90_000:91_000] = sound[120_000:126_000] = 0
    assert 121_000 < pause_in(sound, 80_001, 160_000, 16_000) < 125_000


def test_only_doubted_words_count_as_made_up():
    """The figures are whisper-tiny's: for a click, for long speech, and for one unclear word."""
    cases = (0.76, -0.9, 5), (0.9, -0.17, 80), (0.5, -1.06, 3)
    no_voice = Mock(return_value=False)
    assert [is_made_up(*it, no_voice) for it in cases] == [True, False, False]
    assert no_voice.call_count == 1  # It takes long for a whole window.
    assert not is_made_up(*cases[0], lambda: True)
    assert [is_made_up(*it, no_voice, is_again=True) for it in cases] == [True, False, True]


def test_a_spoken_word_has_a_voice_and_a_click_or_a_beep_has_none(test_data):
    words = [decode_sound(it.read_bytes(), 16_000).samples for it in digits("2345")[::10]]
    assert all(has_voice(it, 16_000) for it in words)
    noise, time = np.random.RandomState(0).randn(48_000), np.arange(48_000) / 16_000
    beeps = [np.sin(2 * np.pi * it * time) * (abs(time - 1) < 0.2) for it in (220, 1000)]
    for sound in (*beeps, noise * (abs(time - 1) < 0.002), noise * (abs(time - 1) < 0.3)):
        assert not has_voice(0.3 * sound + 0.002 * noise[::-1], 16_000)


def test_text_stays_text_in_subtitles():
    figures = {"avg_logprob": 0, "compression_ratio": 1, "no_speech_prob": 0, "tokens": ()}
    segments = [Segment(id=0, seek=0, start=61.5, end=3600, text=" a\n\nb ---> <c>", **figures)]
    assert as_srt(segments) == "1\n00:01:01,500 --> 01:00:00,000\na b -> <c>\n\n"
    assert as_vtt(segments) == "WEBVTT\n\n00:01:01.500 --> 01:00:00.000\na b -&gt; &lt;c&gt;\n\n"
