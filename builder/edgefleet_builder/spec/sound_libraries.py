"""Reads `[audio]` in the words of the library that a model was trained with, and its defaults."""

from typing import Any

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion

Table = dict[str, Any]

OTHER_NAMES = {
    "sr": "sample_rate", "sampling_rate": "sample_rate", "f_min": "fmin", "f_max": "fmax",
    "frame_length": "win_length", "frame_step": "hop_length", "fft_length": "n_fft",
    "num_mel_bins": "n_mels", "lower_edge_hertz": "fmin", "upper_edge_hertz": "fmax",
}  # fmt: skip
NATURAL_LOG = {"log": "ln", "log_offset": 1e-6}
SWITCHES: dict[str, Table] = {"htk": {"mel_scale": "htk"}, "log_mels": NATURAL_LOG}
LIBRARIES: dict[str, Table] = {  # What differs from `AudioSpec`'s own defaults.
    "librosa": {"n_fft": 2048, "hop_length": 512, "n_mels": 128, "top_db": 80, "n_mfcc": 20},
    "torchaudio": {
        "n_fft": 400, "pad_mode": "reflect", "n_mels": 128, "mel_scale": "htk", "norm": "none",
        "n_mfcc": 40, "stretch_bins": True,
    },
    "tensorflow": {
        "center": False, "frame": "win_length", "power": 1, "n_mels": 20, "fmin": 125,
        "fmax": 3800, "mel_scale": "tensorflow", "norm": "none", "dct": "tensorflow",
        "stretch_bins": True, "time_first": True, **NATURAL_LOG,
    },
    "whisper": {
        "sample_rate": 16_000, "features": "log-mel", "n_fft": 400, "hop_length": 160,
        "pad_mode": "reflect", "drop_last": True, "n_mels": 80, "top_db": 80, "mean": [-40],
        "std": [40],
    },
}  # fmt: skip


def in_own_words(written: Table) -> Table:
    """Returns the table with each key under the name that `AudioSpec` has for it."""
    table: Table = {}
    for key, value in written.items():
        keys = {OTHER_NAMES.get(key, key): _normalised(key, value)}
        if key in SWITCHES:
            if not isinstance(value, bool):
                raise InputError(f"audio.{key} is true or false.")
            keys = SWITCHES[key] if value else {}
        if twice := keys.keys() & table.keys():
            raise InputError(f"audio.{key} sets {min(twice)} a second time. Remove one of them.")
        table |= keys
    return table


def library_defaults(library: object, table: Table) -> Table:
    """Returns what the library would take for the keys, some of which follow from others."""
    if not isinstance(library, str) or library not in LIBRARIES:
        raise InputError(
            "Features differ from library to library, so [audio] needs `library`: the one that "
            f"the model was trained with. {suggestion(str(library or ''), LIBRARIES)}"
        )
    found = dict(LIBRARIES[library])
    whole = {key: it for key, it in (found | table).items() if type(it) is int}
    if library == "tensorflow":
        if not {"win_length", "hop_length"} <= whole.keys():
            raise InputError("[audio] needs frame_length and frame_step, as tf.signal.stft does.")
        found["n_fft"] = 1 << (whole["win_length"] - 1).bit_length()
        found["n_mfcc"] = whole.get("n_mels", 1)
    else:
        found["win_length"] = whole.get("n_fft", 1)
    if library == "torchaudio":
        found["hop_length"] = whole.get("win_length", found["win_length"]) // 2
        found["top_db"] = 80 if table.get("features") == "mfcc" else 0
    log = (found | table).get("log")
    if log == "ln":
        found |= {"top_db": 0} | ({"amin": 1e-30} if (found | table).get("log_offset") else {})
    elif log is not None:
        found["log_offset"] = 0
    return found | ({"amin": 1e-5} if (library, log) == ("librosa", "amplitude-db") else {})


def without_idle_keys(table: Table) -> Table:
    """Leaves out what changes nothing, so that no comparison names it as a difference."""
    idle = {"n_mfcc", "dct"} if table["features"] != "mfcc" else set()
    idle |= {"stretch_bins"} if type(size := table["n_fft"]) is int and size % 2 == 0 else set()
    return {key: value for key, value in table.items() if key not in idle}


def _normalised(key: str, value: Any) -> Any:
    if isinstance(value, str):
        word = value.strip().lower()
        if (key, word) == ("top_db", "none"):
            return 0
        return {"logmel": "log-mel", "log_mel": "log-mel"}.get(word, word)
    if key in ("mean", "std") and isinstance(value, int | float):
        return [value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
