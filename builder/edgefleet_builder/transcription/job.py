"""A transcriber's build job: its spec, model and data, read and checked once for all targets."""

from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.importing import find_source
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import Spec, Transcription, how_to_accept
from edgefleet_builder.transcription import known, reference
from edgefleet_builder.transcription.checkpoint import Checkpoint
from edgefleet_builder.transcription.clips import FORMS, read_data
from edgefleet_builder.transcription.graphs import write_decoder, write_encoder
from edgefleet_builder.transcription.layers import Storage
from edgefleet_builder.transcription.scoring import Errors, Model, texts_of, true_texts
from edgefleet_common.errors import InputError
from edgefleet_targets.inputs.speech import read_language
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.speech.spec import ENGLISH, TRANSCRIPTION

WORD_ACCURACY, SAME_WORDS = "word accuracy", "same words"  # Each is 100 less the word error rate.
HOPELESS_RATE, MOST_KNOWN_RATE = 90, 50  # On the user's transcripts, and on the known sentences.
_OTHER_KEYS = ("labels", "input", "audio", "rows", "text", "steps")


class SpeechJob:
    def __init__(
        self,
        spec: Spec,
        path: Path,
        scratch: Path,
        progress: Progress,
        *,
        quantises: bool,
        rebuild: bool,
    ) -> None:
        if key := next((it for it in _OTHER_KEYS if getattr(spec, it)), None):
            raise InputError(f"{path}: a transcriber takes no {key}. Remove it.")
        if spec.budget.min_speedup or not spec.known_answers.synthetic:
            raise InputError(
                f"{path}: a transcriber takes neither min_speedup nor your known answers."
            )
        self.spec, self.progress, self.rebuild, self._scratch = spec, progress, rebuild, scratch
        self.data, self.warnings = read_data(spec.data, path.parent), list[str]()
        if quantises and not self.data:
            raise InputError(
                f"Quantising a transcriber needs speech. Under [data], set `evaluation` to {FORMS}."
            )
        self.checkpoint = checkpoint = Checkpoint(find_source(spec.source, path.parent, progress))
        settings = spec.transcription or Transcription()
        language = read_language(settings.language, checkpoint.speech)
        self.speech = replace(checkpoint.speech, language=language, prompt=settings.prompt)
        self._weights = checkpoint.weights()
        (scratch / "tokenizer.json").write_bytes(checkpoint.tokenizer)
        self.source = source = self.model("fp32", "fp32")
        reference.check_against_transformers(checkpoint, source.loaded, progress, rebuild=rebuild)
        self.heard, self.answers, self.truths = known.Heard.by(source.loaded), [], None
        if self.data:
            self.answers = source.transcribe(self.data, progress, "transcribing", rebuild=rebuild)
            self.truths = true_texts(self.data, self.answers)
        self.errors = Errors.of(self.right_texts, texts_of(self.answers))
        self._check_source()

    @property
    def right_texts(self) -> list[str]:
        return self.truths or texts_of(self.answers)

    @property
    def metric(self) -> str:
        return WORD_ACCURACY if self.truths else SAME_WORDS

    @property
    def budget(self) -> float:
        """In points of word error rate."""
        budget = self.spec.budget
        return budget.max_drop if self.truths else round(100 * (1 - budget.min_agreement), 6)

    def model(self, encoder: Storage, decoder: Storage) -> Model:
        graphs = [
            self._scratch / f"encoder {encoder}.onnx",
            self._scratch / f"decoder {decoder}.onnx",
        ]
        for path, write, storage in zip(
            graphs, (write_encoder, write_decoder), (encoder, decoder), strict=True
        ):
            if not path.exists():
                write(self.checkpoint.config, self._weights, storage, path)
        spec = PipelineSpec(task=TRANSCRIPTION, inputs=(), outputs=(), speech=self.speech)
        return Model(spec, graphs, self._scratch / "tokenizer.json")

    def _check_source(self) -> None:
        if self.data and not any(self.errors.words):
            raise InputError("The data holds no words, so it cannot judge a model. Give it speech.")
        if self.truths:
            rate, most, where = self.errors.rate, HOPELESS_RATE, "your transcripts"
        elif self.speech.language in (None, ENGLISH):
            rate = Errors.of(list(known.SAID.values()), texts_of(self.heard.answers)).rate
            most, where = MOST_KNOWN_RATE, "three sentences of English"
        else:
            return
        if rate > most:
            said = f"The source model's word error rate is {rate:.0f}% on {where}."
            if "low-score" not in self.spec.checks.accept:
                advice = "Check `language` under [transcription], and the model."
                raise InputError(f"{said} {advice} {how_to_accept('low-score')}")
            self.warnings.append(said)
