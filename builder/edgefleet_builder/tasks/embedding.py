"""Models that give one vector for each input, in the builder."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.tensors import EmbeddingCosine
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec
from edgefleet_builder.spec.pictures import image_layout
from edgefleet_builder.spec.text import takes_tokens
from edgefleet_builder.tasks import BuildTask, Certainty, Draft, Size
from edgefleet_common.errors import ModelError
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.embedding import POOLED_OUTPUT
from edgefleet_targets.tensors import Tensors

# The names of outputs that hold an embedding, the surest first.
NAMES = (f"^{POOLED_OUTPUT}$", r"^(?!.*token).*embed", r"hidden_state$|token_embed", r"feat|pool")
ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")  # How their names end in Transformers.
OTHER_NAMES = r"logit|prob|score|class|label|attention|mask"


class EmbeddingTask(BuildTask):
    example_of_evaluation = '"evaluation/"'

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        name = source.config.architecture
        if name.endswith(ENCODERS) and "LMHead" not in name:
            return Certainty.STATED
        has_token_vectors = takes_tokens(source) and len(source.outputs[0].shape) == 3
        return Certainty.FAMILY if has_token_vectors else Certainty.NONE

    def draft(self, source: Source, size: Size | None) -> Draft:
        doubt = (
            "" if source.config.pooling else ". The model does not say which it was trained with"
        )
        line = ("pooling", _usual_pooling(source), f"mean or cls{doubt}")
        return replace(super().draft(source, size), output=(line,))

    def output_spec(self, spec: Spec, path: Path, source: Source) -> OutputSpec:
        pooling = spec.output.pooling or _usual_pooling(source)
        return msgspec.structs.replace(super().output_spec(spec, path, source), pooling=pooling)

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        if len(source.outputs) == 1:
            return ()
        vectors = {
            name: source.output_name(name)
            for name, value in next(iter(seen)).items()
            if value.dtype.kind == "f" and (value.ndim == 3 or value.squeeze().ndim == 1)
        }
        named = ([it for it in vectors if re.search(pattern, vectors[it])] for pattern in NAMES)
        unnamed = [it for it in vectors if not re.search(OTHER_NAMES, vectors[it])]
        if len(found := next(filter(None, named), unnamed)) != 1:
            raise ModelError(
                f"It is not clear which of {', '.join(map(str, source.outputs))} is the "
                'embedding. Name it under [output], as tensors = ["NAME"].'
            )
        return found

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        if POOLED_OUTPUT in seen[0] and next(iter(seen[0])) != POOLED_OUTPUT:
            raise ModelError(f"Devices read its {POOLED_OUTPUT}. Remove tensors from [output].")
        trial.task.decode(seen[0], None)
        return trial.spec.output, None

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return EmbeddingCosine(output, budget)


def _usual_pooling(source: Source) -> str:
    return source.config.pooling or ("cls" if image_layout(source.inputs[0]) else "mean")
