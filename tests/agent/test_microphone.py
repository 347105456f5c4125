"""A microphone, through ALSA itself. A file behind ALSA's own plugin stands for the hardware."""

from contextlib import closing

import numpy as np
import pytest

from edgefleet_agent.cameras.reader import Reader, opening
from edgefleet_agent.doctor.checks import camera_problem
from edgefleet_common.errors import InputError
from edgefleet_ota.settings.values import Camera, checked, read_values
from edgefleet_targets.sound.decoding import decode_sound
from edgefleet_targets.sound.spec import AudioSpec


def test_a_microphone_gives_windows_at_the_models_rate(tmp_path, monkeypatch):
    samples = np.resize(0.25 * np.sin(np.arange(480) * 2 * np.pi / 48), 48_000 * 30)  # 1 kHz.
    (32_767 * samples).astype("<i2").repeat(2).tofile(tmp_path / "heard.raw")
    (config := tmp_path / "alsa.conf").write_text(
        f'pcm.mic {{ type file; slave.pcm {{ type null }}; file "/dev/null"; '
        f'infile "{tmp_path}/heard.raw" }}'
    )
    monkeypatch.setenv("ALSA_CONFIG_PATH", str(config))
    camera, audio = Camera(source="alsa://mic", model="m"), AudioSpec(sample_rate=8000, length=4000)
    with closing(Reader(opening(camera, audio=audio))) as reader:
        seen, data = reader.next_frame()
    window = decode_sound(data)
    assert (window.rate, window.samples.size) == (8000, 4000)
    assert np.abs(np.fft.rfft(window.samples)).argmax() == 500
    assert window.samples.std() == pytest.approx(0.25 / 2**0.5, rel=0.02)
    assert seen.decoder == "ALSA, 48000 Hz, 2 channels"
    assert camera_problem(Camera(source="alsa://unplugged", model="m"))
    mono = Camera(
        source="alsa://mic", model="m", options={"ch_layout": "mono", "sample_rate": 16_000}
    )
    with closing(Reader(opening(mono))) as reader:
        assert reader.next_frame()[0].decoder == "ALSA, 16000 Hz, 1 channel"


@pytest.mark.parametrize(
    "name", ["default", "plughw:1,0", "sysdefault:CARD=Mic", "hw:CARD=A,DEV=0"]
)
def test_a_server_may_name_a_card_but_no_plugin(name):
    assert checked("cameras.yard.source", f"alsa://{name}")
    for other in ("file:FILE=x", f"tee:{name},x", f"{name},'x'", f"plug:{name}"):
        with pytest.raises(InputError, match="microphone"):
            checked("cameras.yard.source", f"alsa://{other}")


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("sounds.dog.quiet", "2s", "needs cameras.yard.sounds.dog.classes"),
        ("lines.a.points", [[0, 0], [1, 1]], "no lines"),
        ("keep_pictures", "1M", "or pictures"),
    ],
)
def test_rules_that_do_not_suit_sound_are_refused(key, value, complaint):
    given = {"source": "alsa://default", "model": "m", key: value}
    with pytest.raises(InputError, match=complaint):
        read_values({f"cameras.yard.{key}": it for key, it in given.items()})
