"""What a model's releases say about labelling its samples: their classes, and the kind of label."""

from contextlib import suppress
from typing import Literal, NamedTuple

from sqlmodel import col, select

from edgefleet_common.errors import EdgefleetError
from edgefleet_server.fleet import Work
from edgefleet_server.registry import comparisons
from edgefleet_server.samples.search import Answer
from edgefleet_server.store.tables.registry import Release
from edgefleet_targets.tasks import ORIENTED, TASKS, OutputSpec


class Labelling(NamedTuple):
    """`kind` is what a person can give here: one class, several, plain boxes, or only a verdict."""

    kind: Literal["class", "classes", "boxes", "verdict"]
    threshold: float = 0

    def claimed(self, answer: Answer) -> Answer:
        """What an answer says is there. A classifier also lists the classes that lost."""
        if self.kind == "classes":
            return [it for it in answer if it["score"] > self.threshold]
        return answer[:1] if self.kind == "class" else answer


def of_model(work: Work, model: str) -> tuple[str, ...]:
    """Lists the classes of the newest release in use. It may download them."""
    query = select(Release.version).filter_by(name=model, withdrawn=None, collected=None)
    if version := work.db.exec(query.order_by(col(Release.published).desc()).limit(1)).first():
        with suppress(EdgefleetError, FileNotFoundError):  # A class can still be typed.
            return comparisons.labels_of(work, model, version)
    return ()


def labelling(work: Work, model: str, version: str, task: str) -> Labelling:
    if (key := (labelling, model, version, task)) not in work.remembered:
        work.remembered[key] = _labelling(task, _output_of(work, model, version))
    found: Labelling = work.remembered[key]
    return found


def _output_of(work: Work, model: str, version: str) -> OutputSpec:
    with suppress(EdgefleetError):  # Its files may have been collected.
        if manifest := comparisons.any_manifest(work, model, version):
            return manifest.pipeline.output
    return OutputSpec()


def _labelling(name: str, output: OutputSpec) -> Labelling:
    if name == "detection":
        return Labelling("verdict" if output.decoder == ORIENTED else "boxes")
    if name == "anomaly":  # Its classes are the two verdicts.
        return Labelling("class")
    with suppress(EdgefleetError):  # A device names the task, so no plugin is loaded for it.
        task = TASKS.find(name)(output, ()) if name in TASKS.builtin else None
        if task and task.has_classes and not task.has_boxes and task.labels_name_the_output:
            return (
                Labelling("classes", task.threshold) if output.multi_label else Labelling("class")
            )
    return Labelling("verdict")
