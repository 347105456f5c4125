"""A loaded transcriber. It takes a long sound in windows, and cuts them at pauses.

The model's own times are too coarse for that. A window that began inside a word would often lose
the whole sentence after it.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.speech import PreparedSpeech, SpeechInput
from edgefleet_targets.pipeline import Execution, Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import Runtime
from edgefleet_targets.sound.features import Features, Samples
from edgefleet_targets.sound.windows import window_at
from edgefleet_targets.speech import window
from edgefleet_targets.speech.network import FEATURES, Decoding
from edgefleet_targets.speech.silence import (
    has_voice,
    is_faint,
    is_made_up,
    is_steady,
    pause_in,
    steady_frames,
)
from edgefleet_targets.speech.spec import ENGLISH, Segment, Transcript
from edgefleet_targets.speech.words import words_of
from edgefleet_targets.tasks.transcription import CONFIDENCE, LOGITS, TRANSCRIPT, Transcription
from edgefleet_targets.tensors import Tensors

LEAST_SECONDS = 1  # From one window to the next, and in a window that repeats the end of another.
LEAD_FRAMES = 50  # Are kept before the first sound.
# A clip of a word or two often begins with the word, whose first sound the model then misses.
SHORT_SECONDS, LEAD_SECONDS = 2, 0.25


@dataclass
class _Draft:
    """A transcript while it is being written."""

    language: str | None
    segments: list[Segment] = field(default_factory=list)
    logits: Samples | None = None
    ended_before: int = 0  # The end of the last window, in samples, if the model ended its text.


class SpeechPipeline(Pipeline):
    input: SpeechInput

    def __init__(
        self, spec: PipelineSpec, encoder: Runtime, decoder: Runtime, tokenizer: Path
    ) -> None:
        assert spec.speech is not None
        self.spec, self.speech, self.runtime, self.decoder = spec, spec.speech, encoder, decoder
        self.task = Transcription(spec.output, ())
        self.input = SpeechInput(spec, spec.speech, tokenizer)
        self.features = Features(spec.speech.audio)

    def outputs(self, prepared: Prepared, advance: Callable[[], None] = lambda: None) -> Tensors:
        assert isinstance(prepared, PreparedSpeech)
        draft, at, rate = _Draft(prepared.language), 0, self.speech.audio.sample_rate
        lead = LEAD_SECONDS if (seconds := prepared.samples.size / rate) < SHORT_SECONDS else 0
        if lead and not is_faint(prepared.samples):
            prepared = replace(prepared, samples=np.pad(prepared.samples, (int(lead * rate), 0)))
        while at < prepared.samples.size:
            advance()
            at += self._add_window(draft, prepared, at, advance)
        segments = tuple(_earlier(it, lead) for it in draft.segments)
        text = self.input.tokenizer.decode([it for one in segments for it in one.tokens]).strip()
        transcript = Transcript(text, draft.language or "", round(seconds, 3), segments)
        logprobs = [one.avg_logprob for one in segments for _ in one.tokens]
        return {
            TRANSCRIPT: np.array(transcript, object),
            CONFIDENCE: np.array(math.exp(fmean(logprobs)) if logprobs else 0.0),
            LOGITS: np.zeros(1) if draft.logits is None else draft.logits,
        }

    def _add_window(
        self, draft: _Draft, clip: PreparedSpeech, at: int, advance: Callable[[], None]
    ) -> int:
        """Returns how many samples it has dealt with."""
        audio, special = self.speech.audio, self.speech.tokens
        if (samples := clip.samples[at:]).size > (length := audio.length):
            samples = samples[: pause_in(samples, 2 * length // 3, length, audio.sample_rate)]
        if is_faint(samples):
            return samples.size
        features = self.features(window_at(samples, 0, audio.length))
        real = features[:, : samples.size // audio.hop_length]
        if (steady := steady_frames(real, audio)) == real.shape[1]:
            return samples.size
        if steady > 3 * LEAD_FRAMES:  # Or the first phrase would be said to begin at once.
            return (steady - LEAD_FRAMES) * audio.hop_length
        encoded = self.runtime.infer({FEATURES: features[None]})
        logits = Decoding(self.decoder, encoded).add([special.start])
        if draft.logits is None:
            draft.logits = self._first_word(encoded)
        no_speech = math.exp(window.log_softmax(logits)[special.no_speech])
        language = draft.language or max(
            special.languages, key=lambda it: logits[special.languages[it]]
        )
        opening = self._opening(language, clip.prompt)
        written = window.write(self.speech, Decoding(self.decoder, encoded), opening, advance)
        count = sum(len(it.tokens) for it in written.phrases)
        is_again = (end := at + samples.size) <= draft.ended_before
        is_voiced = partial(has_voice, samples, audio.sample_rate)
        if is_made_up(no_speech, written.mean_logprob, count, is_voiced, is_again=is_again):
            return samples.size
        draft.ended_before = end if written.has_ended else 0
        phrases, done = self._finished(written, samples)
        spoken = [it for it in phrases if it is phrases[0] or self._has_sound(real, it)]
        if self._add_segments(draft, spoken, at, samples.size, written.mean_logprob, no_speech):
            draft.language = language
        return done

    def _finished(
        self, written: window.Written, samples: Samples
    ) -> tuple[list[window.Phrase], int]:
        """The phrases to keep, and the samples that they cover, as the model may stop early.

        It also takes a much quieter voice for the end of the speech, and hears that one only alone.
        """
        rate, (*earlier, last) = self.speech.audio.sample_rate, written.phrases
        kept = earlier if last.end is None else written.phrases
        done, least = round((kept[-1].end or 0) * rate) if kept else 0, LEAST_SECONDS * rate
        if written.has_ended:
            if least // 2 <= done <= samples.size - 2 * least:  # Enough to be found steady.
                return kept, pause_in(samples, done, done + least, rate)
        elif least <= done <= samples.size - least:
            return kept, pause_in(samples, done - least // 2, done + least, rate)
        return written.phrases, samples.size

    def _first_word(self, encoded: Tensors) -> Samples:
        """Its scores, for known answers. No earlier choice bears on them, so no near tie does."""
        opening = self._opening(self.speech.language or ENGLISH, ())
        logits = Decoding(self.decoder, encoded).add([*opening, self.speech.tokens.first_time])
        return np.asarray(logits - logits.mean())

    def _opening(self, language: str, prompt: Sequence[int]) -> list[int]:
        special = self.speech.tokens
        task = [special.languages[language], special.transcribe] if special.languages else []
        return [*([special.previous, *prompt] if prompt else []), special.start, *task]

    def _has_sound(self, features: Samples, phrase: window.Phrase) -> bool:
        """After the last words, the model may go on writing about the silence."""
        rate = (audio := self.speech.audio).sample_rate / audio.hop_length
        begin = round(phrase.start * rate)
        end = None if phrase.end is None else round((phrase.end + LEAST_SECONDS) * rate)
        return begin < features.shape[1] and not is_steady(features[:, begin:end], audio)

    def _add_segments(
        self,
        draft: _Draft,
        phrases: Sequence[window.Phrase],
        at: int,
        size: int,
        logprob: float,
        no_speech: float,
    ) -> bool:
        """Returns whether any phrase had words."""
        rate, before = self.speech.audio.sample_rate, len(draft.segments)
        texts = [self.input.tokenizer.decode(it.tokens) for it in phrases]
        whole = "".join(texts).encode()
        for phrase, text in zip(phrases, texts, strict=True):
            if words_of(text):
                start, end = (min(it, size / rate) for it in (phrase.start, phrase.end or math.inf))
                segment = Segment(
                    id=len(draft.segments),
                    seek=100 * at // rate,
                    start=round(at / rate + start, 2),
                    end=round(at / rate + end, 2),
                    text=text,
                    tokens=tuple(phrase.tokens),
                    avg_logprob=round(logprob, 4),
                    compression_ratio=round(len(whole) / len(zlib.compress(whole)), 3),
                    no_speech_prob=round(no_speech, 4),
                )
                draft.segments.append(segment)
        return len(draft.segments) > before


def _earlier(segment: Segment, seconds: float) -> Segment:
    start, end = (round(max(it - seconds, 0.0), 2) for it in (segment.start, segment.end))
    return msgspec.structs.replace(segment, start=start, end=end)


def open_speech(
    target: Target,
    models: Sequence[Path],
    tokenizer: Path,
    spec: PipelineSpec,
    *,
    on_cpu: bool,
    threads: int = 0,
    spin: bool = True,
) -> tuple[SpeechPipeline, Execution]:
    """`models` are the encoder and the decoder."""
    (encoder, execution), (decoder, _) = (
        open_runtime(target, it, on_cpu=on_cpu, threads=threads, spin=spin) for it in models
    )
    return SpeechPipeline(spec, encoder, decoder, tokenizer), execution
