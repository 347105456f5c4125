"""Transcribes the user's clips, and counts word errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import msgspec

import edgefleet_targets.speech
from edgefleet_builder.generation.stored import stored
from edgefleet_builder.progress import Progress
from edgefleet_builder.transcription.clips import Clips
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of_file
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.profiles import find_target
from edgefleet_targets.speech.pipeline import SpeechPipeline, open_speech
from edgefleet_targets.speech.words import word_errors, words_of
from edgefleet_targets.tasks import Prediction

ANSWERS = "answers.json"
LEAST_HEARD = 0.25  # Of the clips. If it says their folders' names so often, those are transcripts.


@dataclass(frozen=True)
class Model:
    spec: PipelineSpec
    graphs: Sequence[Path]
    tokenizer: Path

    @cached_property
    def loaded(self) -> SpeechPipeline:
        return open_speech(
            find_target("cpu"), self.graphs, self.tokenizer, self.spec, on_cpu=True, spin=False
        )[0]

    def transcribe(
        self,
        data: Clips,
        progress: Progress,
        doing: str,
        *,
        rebuild: bool = False,
    ) -> list[Prediction]:
        def make(entry: Path) -> None:
            answers = []
            for clip in progress.track(data.clips, doing):
                try:
                    (answer,) = self.loaded.predict(clip.path.read_bytes())
                except InputError as error:
                    raise InputError(f"{clip.path}: {error}") from error
                answers.append(msgspec.structs.replace(answer, extra=None))
            (entry / ANSWERS).write_bytes(msgspec.json.encode(answers))

        code = sorted(Path(edgefleet_targets.speech.__file__).parent.glob("*.py"))
        files = list(map(digest_of_file, (*self.graphs, self.tokenizer, *code)))
        key = files, self.spec, data.digests, version("edgefleet")
        entry = stored("transcripts", key, make, rebuild=rebuild)
        return msgspec.json.decode((entry / ANSWERS).read_bytes(), type=list[Prediction])


@dataclass(frozen=True)
class Errors:
    """Word errors, clip by clip."""

    errors: list[int]
    words: list[int]

    @classmethod
    def of(cls, right: Sequence[str], heard: Sequence[str]) -> "Errors":
        words = list(map(words_of, right))
        errors = [word_errors(a, words_of(b)) for a, b in zip(words, heard, strict=True)]
        return cls(errors, list(map(len, words)))

    @property
    def total_words(self) -> int:
        return max(sum(self.words), 1)

    @property
    def rate(self) -> float:
        """In points. Added words can take it past 100."""
        return 100 * sum(self.errors) / self.total_words

    @property
    def least_margin(self) -> float:
        """What so few words leave open, even if none of them changes."""
        return 300 / self.total_words

    def margin(self, before: "Errors") -> float:
        """Half the paired 95% interval of its rise. Words of one clip are not independent."""
        rise = (self.rate - before.rate) / 100
        clips = zip(self.errors, before.errors, self.words, strict=True)
        spread = math.hypot(*(new - old - rise * words for new, old, words in clips))
        return max(196 * spread / self.total_words, self.least_margin)


def texts_of(answers: Sequence[Prediction]) -> list[str]:
    return [it.label for it in answers]


def true_texts(data: Clips, *answers: Sequence[Prediction]) -> list[str] | None:
    """The transcripts. Folders may be named for what is said, or for who says it."""
    if data.texts is not None:
        return data.texts
    names = [it.path.parent.name for it in data.clips]
    heard = (Errors.of(names, texts_of(it)).errors.count(0) for it in answers)
    return names if len(set(names)) > 1 and max(heard) >= LEAST_HEARD * len(names) else None
