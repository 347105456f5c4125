"""Runs a release on this machine, through the same code as a device."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from PIL import Image

from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError, UnavailableError
from edgefleet_ota.manifest import Manifest
from edgefleet_ota.release import Artifact, read_release
from edgefleet_targets.drawing import Canvas, is_placed
from edgefleet_targets.inputs.arrays import Arrays
from edgefleet_targets.pipeline_spec import Execution
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.programs import Program
from edgefleet_targets.speech.spec import Recording, Transcript
from edgefleet_targets.tasks import Prediction, Predictions
from edgefleet_targets.tensors import Tensors

if TYPE_CHECKING:
    from edgefleet_targets.chat.pipeline import Completion

CAPTIONS = 5


class Pipeline:
    """One loaded artifact. Calls must not overlap."""

    def __init__(self, loaded: Program, manifest: Manifest, execution: Execution) -> None:
        self.program = loaded
        self.manifest = manifest
        self.target = manifest.target.name
        self.execution = execution

    @classmethod
    def open(
        cls,
        release: AnyPath,
        target: str | None = None,
        *,
        threads: int = 0,
        allow_code: bool = False,
    ) -> "Pipeline":
        """Loads `target`, or the artifact that suits this machine best, and proves it.

        An artifact for other hardware runs on this CPU, and `execution.stand_in` says so.
        A release with Python steps opens only with `allow_code`.
        """
        artifacts = read_release(Path(release))
        if target is not None and target not in artifacts:
            raise InputError(
                f"{release} has no artifact for {target}, only {', '.join(artifacts)}."
            )
        problems = []
        for artifact, on_cpu in _choices([artifacts[target]] if target else [*artifacts.values()]):
            artifact.verify()
            if artifact.manifest.code and not allow_code:
                names = ", ".join(it.path for it in artifact.manifest.code)
                raise InputError(
                    f"{release} holds Python code, in {names}. If you trust it, add --allow-code, "
                    "or in Python allow_code=True."
                )
            try:
                loaded, execution = artifact.open_program(
                    on_cpu=on_cpu, threads=threads, allow_code=allow_code
                )
            except UnavailableError as error:
                problems.append(str(error))
                continue
            artifact.prove(loaded)
            return cls(loaded, artifact.manifest, execution)
        raise UnavailableError(" ".join(dict.fromkeys(problems)))

    def predict(self, given: Arrays | str, pixel_format: str = "rgb") -> list[Prediction]:
        """Takes a picture's file or frame, a sound's file or samples, a text, or arrays."""
        return list(self.program.predict(given, pixel_format))

    def chat(self, given: str | bytes | Mapping[str, Any]) -> "Completion":
        """A generator's whole answer, to one message or to a request as OpenAI's API takes it."""
        from edgefleet_targets.chat.pipeline import ChatPipeline

        if not isinstance(model := self.program.main, ChatPipeline):
            raise InputError(f"{self.manifest.name} is not a generator.")
        request = model.input.decode(given)
        return model.generate(request, model.input.tokens(request))

    def transcribe(
        self, sound: Arrays, *, language: str | None = None, prompt: str | None = None
    ) -> Transcript:
        """What is said in a sound's file or samples, with the times of its phrases."""
        if not self.manifest.pipeline.speech:
            raise InputError(f"{self.manifest.name} is not a transcriber.")
        answer = self.program.predict(Recording(sound, language, prompt))
        return msgspec.convert(self.program.main.task.reply(answer), Transcript)

    def draw(
        self, given: Arrays | str, answer: Predictions, pixel_format: str = "rgb"
    ) -> Image.Image:
        """Draws an input with its answer from `predict`. What has no place in it is written."""
        model = self.program.main
        image = model.input.draw(model.input.decode(given, pixel_format), answer)
        if image is None:
            raise InputError(
                f"{self.manifest.name} takes {model.spec.input_kind}, which cannot be drawn."
            )
        lines = [" ".join(model.task.cells(it)) for it in answer if not is_placed(it)]
        Canvas(image).captions(lines[:CAPTIONS] if answer else ["nothing found"])
        return image

    def infer(self, inputs: Tensors) -> Tensors:
        """Raw tensors, with the source model's names, shapes and types."""
        return self.program.main.infer(inputs)


def _choices(artifacts: list[Artifact]) -> Iterator[tuple[Artifact, bool]]:
    """Those for this hardware, best first. Then all as stand-ins, the plainest first."""
    ranked = sorted(artifacts, key=lambda artifact: artifact.manifest.target.rank)
    yield from ((a, False) for a in ranked[::-1] if not missing_hardware(a.manifest.target))
    yield from ((artifact, True) for artifact in ranked)
