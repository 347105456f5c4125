"""Compares two transcribers, by what each makes of the new one's data."""

from collections.abc import Sequence
from pathlib import Path

from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import read_spec
from edgefleet_builder.transcription.clips import Clips, read_data
from edgefleet_builder.transcription.scoring import Model, true_texts
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.comparison.contract import Side
from edgefleet_ota.comparison.recorded import Recorded, RecordedAnswers
from edgefleet_ota.comparison.verdict import Records, compare, worst
from edgefleet_ota.release import Artifact
from edgefleet_targets.tasks import Prediction


def compare_transcribers(
    spec: Path, earlier: Sequence[Artifact], artifacts: Sequence[Artifact], progress: Progress
) -> Comparison:
    """Each artifact is held against the old one of its target, or else the most general."""
    data, found = read_data(read_spec(spec).data, spec.parent), []
    progress.subject = "comparison"
    for new in artifacts:
        name = new.manifest.target.name
        old = min(
            earlier, key=lambda it: (it.manifest.target.name != name, it.manifest.target.rank)
        )
        old.verify()
        runs = data and old.manifest.pipeline.speech
        records = _records(data, old, new, progress) if data and runs else (None, None)
        found.append(compare(Side(old.manifest, ()), Side(new.manifest, ()), records))
    return worst(found)


def _records(data: Clips, old: Artifact, new: Artifact, progress: Progress) -> Records:
    was, now = (
        model_of(it).transcribe(data, progress, f"answering with {it.manifest.version}")
        for it in (old, new)
    )
    texts = true_texts(data, was, now)

    def recorded(answers: Sequence[Prediction]) -> RecordedAnswers:
        samples = {
            str(at): Recorded((it,), (Prediction(0, texts[at], 1),) if texts else None)
            for at, it in enumerate(answers)
        }
        return RecordedAnswers(samples=samples)

    return recorded(was), recorded(now)


def model_of(artifact: Artifact) -> Model:
    manifest = artifact.manifest
    assert manifest.tokenizer is not None
    graphs = [artifact.release / it.path for it in manifest.model_files]
    return Model(manifest.pipeline, graphs, artifact.release / manifest.tokenizer.path)
