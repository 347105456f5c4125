"""A transcriber as data. The agent's main process reads these types, so nothing here is heavy."""

from typing import Annotated, Any, NamedTuple

import msgspec

from edgefleet_targets.profiles import Target
from edgefleet_targets.sound.spec import AudioSpec

TRANSCRIPTION, SPEECH = "transcription", "speech"  # The task and the input.
ENGLISH = "en"
MAX_PROMPT_CHARACTERS = 10_000

Prompt = Annotated[str, msgspec.Meta(max_length=MAX_PROMPT_CHARACTERS)]


class Tokens(msgspec.Struct, frozen=True, kw_only=True):
    """The numbers of Whisper's special tokens. Text lies below `end`."""

    end: int
    start: int
    previous: int  # Begins a prompt.
    transcribe: int
    no_speech: int
    first_time: int  # It and all above it are times, from 0 in steps of 20 ms.
    languages: dict[str, int] = {}  # By their codes. A model of English alone has none.
    suppressed: tuple[int, ...] = ()


class SpeechSpec(msgspec.Struct, frozen=True, kw_only=True):
    audio: AudioSpec  # Of one window.
    tokens: Tokens
    context: int  # The decoder's, in tokens. A prompt may take half.
    language: str | None = None  # For a caller who names none. Without it, each clip's is detected.
    prompt: Prompt | None = None  # For a caller who gives none.

    @property
    def languages(self) -> set[str]:
        return set(self.tokens.languages) or {ENGLISH}


class Recording(NamedTuple):
    sound: Any  # A file's bytes, or samples.
    language: str | None = None
    prompt: str | None = None


class Segment(msgspec.Struct, frozen=True, kw_only=True):
    """A phrase, with the fields of OpenAI's API. Its last four are those of its window."""

    id: int
    seek: int  # Where its window begins, in hundredths of a second.
    start: float
    end: float
    text: str
    tokens: tuple[int, ...]
    temperature: float = 0
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript(msgspec.Struct, frozen=True):
    text: str
    language: str = ""  # Its code. Empty if nobody spoke, and none was named.
    duration: float = 0
    segments: tuple[Segment, ...] = ()


def can_transcribe(target: Target) -> bool:
    return (target.runtime, target.processor) == ("onnxruntime", "cpu")
