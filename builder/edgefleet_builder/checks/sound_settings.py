"""The settings of `[audio]` that are most often mistaken."""

from contextlib import suppress
from typing import Any

import msgspec

from edgefleet_targets.sound.spec import AudioSpec

RATES = (8000, 16_000, 22_050, 32_000, 44_100, 48_000)
OTHER_FEATURES: tuple[dict[str, Any], ...] = (
    {"mel_scale": "slaney"},
    {"mel_scale": "htk"},
    {"norm": "slaney"},
    {"norm": "none"},
    {"mel_scale": "slaney", "norm": "slaney"},
    {"mel_scale": "htk", "norm": "none"},
    {"power": 1},
    {"power": 2},
    {"log": "db", "log_offset": 0.0, "top_db": 80.0},
    {"log": "db", "log_offset": 0.0, "top_db": 80.0, "ref": "max"},
    {"log": "ln", "log_offset": 1e-6, "top_db": 0.0, "ref": "one"},
    {"top_db": 0.0},
)


def usual_sounds(audio: AudioSpec) -> list[AudioSpec]:
    """Returns `audio`, and its variants that give a model's input the same shape."""
    changes: list[dict[str, Any]] = [{}, *({"sample_rate": it} for it in RATES)]
    changes += [{"normalize": it} for it in ("none", "peak", "standard")]
    changes += OTHER_FEATURES if audio.features != "waveform" else ()
    found = []
    for change in changes:
        with suppress(msgspec.ValidationError):  # Such as an fmax that the rate cannot hold.
            found.append(msgspec.convert(msgspec.structs.asdict(audio) | change, AudioSpec))
    return list(dict.fromkeys(found))
