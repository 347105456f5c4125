"""Speech as a model's input: a sound of any length, with its language and a prompt."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.inputs import Input, Looks, Prepared
from edgefleet_targets.inputs.sound import read_sound, sound_looks
from edgefleet_targets.inputs.text import load_tokenizer
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.sound.decoding import load_av
from edgefleet_targets.sound.features import Samples
from edgefleet_targets.speech.spec import ENGLISH, MAX_PROMPT_CHARACTERS, Recording, SpeechSpec
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class PreparedSpeech(Prepared):
    samples: Samples
    language: str | None
    prompt: list[int]
    count: int

    @property
    def window_count(self) -> int:
        return self.count


class SpeechInput(Input):
    def __init__(self, spec: PipelineSpec, speech: SpeechSpec, tokenizer: Path) -> None:
        super().__init__(spec, (), tokenizer)
        load_av()
        self._speech, self._rate = speech, speech.audio.sample_rate
        self.tokenizer = load_tokenizer(tokenizer)

    def decode(self, given: Any, pixel_format: str = "rgb") -> Recording:
        sound, language, prompt = given if isinstance(given, Recording) else Recording(given)
        if len(prompt or "") > MAX_PROMPT_CHARACTERS:
            raise InputError(f"A prompt may have {MAX_PROMPT_CHARACTERS:,} characters.")
        language = read_language(language, self._speech)
        return Recording(read_sound(sound, self._rate).at_rate(self._rate), language, prompt)

    def prepare(self, decoded: Recording) -> PreparedSpeech:
        speech, samples = self._speech, decoded.sound.samples
        text = (decoded.prompt or speech.prompt or "").strip()
        prompt = self.tokenizer.encode(f" {text}").ids if text else []
        return PreparedSpeech(
            {},
            None,
            samples=samples,
            language=decoded.language,
            prompt=prompt[1 - speech.context // 2 :],
            count=math.ceil(samples.size / speech.audio.length),
        )

    def check(self, batch: Tensors) -> None:
        raise InputError("A transcriber takes no tensors. Use /v1/audio/transcriptions.")

    def looks(self, prepared: Prepared) -> Looks:
        assert isinstance(prepared, PreparedSpeech)
        return sound_looks(prepared.samples[: self._speech.audio.length], self._rate)

    def draw(self, decoded: Recording, answer: Predictions) -> Image.Image:
        from edgefleet_targets.sound.spectrogram import spectrogram  # With it come the fonts.

        return spectrogram(decoded.sound.samples, self._speech.audio)


def read_language(given: str | None, speech: SpeechSpec) -> str | None:
    """Gives a language's code, as of `de` or `de-AT`. None if it is to be detected."""
    known = speech.languages
    if not (written := (given or speech.language or "").strip()):
        return None if speech.tokens.languages else ENGLISH
    if (code := written.lower().replace("_", "-").partition("-")[0]) not in known:
        raise InputError(
            f"This model has no language {written[:20]!r}. Give one of: {', '.join(sorted(known))}."
        )
    return code
