"""Reads a Whisper checkpoint, as Transformers saves one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import ml_dtypes  # noqa: F401 - With it, NumPy reads BF16.
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from edgefleet_builder.data.files import read_document
from edgefleet_builder.importing import Found
from edgefleet_builder.spec.sound_libraries import LIBRARIES
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Origin
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.speech.spec import SpeechSpec, Tokens

MAX_WEIGHTS = 500 * 10**6  # In the encoder, and in the decoder. An ONNX file holds 2 GiB.
FRAMES_A_POSITION = 2


class Config(msgspec.Struct, frozen=True):
    d_model: int
    vocab_size: int
    num_mel_bins: int
    encoder_layers: int
    decoder_layers: int
    encoder_attention_heads: int
    decoder_attention_heads: int
    max_source_positions: int
    max_target_positions: int
    suppress_tokens: tuple[int, ...] | None = None

    @property
    def weights(self) -> tuple[int, int]:
        """About how many the encoder has, and the decoder."""
        square, layers = self.d_model**2, self.decoder_layers
        encoder = (12 * self.encoder_layers + 2 * layers) * square
        return encoder, 14 * layers * square + self.vocab_size * self.d_model


class Checkpoint:
    def __init__(self, found: Found) -> None:
        if not found.is_transcriber:
            raise InputError(f"{found.location} is not a Whisper checkpoint in safetensors.")
        self._found, self.folder = found, found.path
        with self._reading():
            self.config = msgspec.convert(self._read("config.json"), Config)
            if max(self.config.weights) > MAX_WEIGHTS:
                raise InputError(f"{found.location} is too large. The largest Whisper is medium.")
            shards = self._read("model.safetensors.index.json").get("weight_map", {})
            names = {it.rpartition("/")[2] for it in shards.values()} or {"model.safetensors"}
            self._files = [self.folder / it for it in sorted(names)]
            for file in (*self._files, self.folder / "tokenizer.json"):
                if not file.is_file():
                    raise InputError(f"{found.location} lacks {file.name}.")
            self._tokenizer = self._read("tokenizer.json")
            self.speech = self._speech()

    @cached_property
    def origin(self) -> Origin:
        found, files = self._found, [*self._files, self.folder / "config.json"]
        digest = digest_of("".join(map(digest_of_file, files)).encode())
        return Origin(
            location=found.location, kind=found.kind, sha256=digest, revision=found.revision
        )

    @property
    def tokenizer(self) -> bytes:
        """It has no special tokens, so none can be written in a prompt."""
        plain = self._tokenizer | dict.fromkeys(("post_processor", "padding", "truncation"))
        return msgspec.json.encode(plain | {"added_tokens": []})

    def weights(self) -> dict[str, NDArray[Any]]:
        found = {}
        with self._reading():
            for path in self._files:
                with safe_open(path, "np") as file:
                    for name in file.keys():  # noqa: SIM118 - It is no dictionary.
                        found[name.removeprefix("model.")] = file.get_tensor(name)
        if bad := next((name for name, it in found.items() if not np.isfinite(it).all()), None):
            raise InputError(f"In {self._found.location}, {bad} holds NaN or infinity.")
        return found

    def _speech(self) -> SpeechSpec:
        config, generation = self.config, self._read("generation_config.json")
        added = {it["content"].strip("<|>"): it["id"] for it in self._tokenizer["added_tokens"]}
        start, after = added["startoftranscript"], added["translate"]
        is_multilingual = generation.get("is_multilingual", config.vocab_size != 51_864)
        languages = {code: it for code, it in added.items() if start < it < after}
        suppressed = generation.get("suppress_tokens") or config.suppress_tokens or ()
        tokens = Tokens(
            end=added["endoftext"],
            start=start,
            previous=added["startofprev"],
            transcribe=added["transcribe"],
            no_speech=added["notimestamps"] - 1,
            first_time=added["notimestamps"] + 1,
            languages=languages if is_multilingual else {},
            suppressed=tuple(it for it in suppressed if 0 <= it < added["endoftext"]),
        )
        if config.vocab_size != tokens.first_time + config.max_source_positions + 1:
            raise InputError(f"In {self._found.location}, the tokenizer is another model's.")
        table = LIBRARIES["whisper"] | {"n_mels": config.num_mel_bins}
        table["length"] = FRAMES_A_POSITION * config.max_source_positions * table["hop_length"]
        audio = msgspec.convert(table, AudioSpec)
        return SpeechSpec(audio=audio, tokens=tokens, context=config.max_target_positions)

    def _read(self, name: str) -> Any:
        return read_document(file) if (file := self.folder / name).is_file() else {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            msgspec.MsgspecError,
            SafetensorError,
            AttributeError,
            KeyError,
            TypeError,
        ) as error:
            raise InputError(f"{self._found.location} is not understood: {error!r}.") from error
