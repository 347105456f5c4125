"""A model's samples on the server, and what its task makes of their labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.sample_index import Entry
from edgefleet_targets.tasks import (
    ORIENTED,
    TASKS,
    OutputSpec,
    Prediction,
    Predictions,
    Task,
    masks,
)
from edgefleet_targets.tasks.pose_decoders import SURE_POINT

_PLACES = {"segmentation": "mask", "pose": "keypoints"}


class ErasedError(EdgefleetError):
    """The sample was erased after it was listed."""


@dataclass(frozen=True)
class Model:
    """It is described by its newest release."""

    client: Client
    name: str
    task_name: str
    input_kind: str
    task: Task

    @classmethod
    def of(cls, client: Client, name: str) -> "Model":
        found = client.model_task(name)
        output = msgspec.convert(found["output"], OutputSpec)
        task = TASKS.find(found["task"])(output, found["classes"])
        return cls(client, name, found["task"], found["input_kind"], task)

    @cached_property
    def place(self) -> str | None:
        """The field of a label that says where a thing is, if the task needs one."""
        if self.task.spec.decoder == ORIENTED:
            return "corners"
        return _PLACES.get(self.task_name, "box" if self.task.has_boxes else None)

    @property
    def keypoint_names(self) -> list[str]:
        return list(self.task.options["keypoint_names"]) if self.place == "keypoints" else []

    def entries(self, **wanted: Any) -> Iterator[Entry]:
        """Yields the samples, but for those from when the model had another task."""
        for found in self.client.each_sample(self.name, **wanted):
            entry = msgspec.convert(found, Entry)
            if (entry.task, entry.input_kind) == (self.task_name, self.input_kind):
                yield entry

    def with_whole_label(self, entry: Entry) -> Entry:
        """Keeps only the classes of a label that lacks its places, as it cannot be trained on."""
        label = entry.label
        if label is None or self.is_whole(label):
            return entry
        return replace(entry, label=None, present=tuple(dict.fromkeys(it.label for it in label)))

    def is_whole(self, label: Predictions) -> bool:
        if self.place is None:
            return len(label) == 1 or not self.task.is_one_class
        if not all(masks.is_valid(it.mask) for it in label if it.mask):
            return False
        needed = {self.place, *["box"] * self.task.has_boxes}
        return all(getattr(it, key) is not None for it in label for key in needed)

    def prelabel(self, entry: Entry) -> list[Prediction]:
        """The part of an answer that the model stands by."""
        if self.task.is_one_class:
            return list(entry.predictions[:1])
        least = -1 if self.place or not self.task.has_classes else self.task.threshold
        found = (_with_sure_points(it) for it in entry.predictions if it.score > least)
        return [it for it in found if self.is_whole([it]) and _shows_something(it)]

    def download(self, entry: Entry) -> bytes:
        try:
            data = self.client.sample_file(self.name, entry.id)
        except InputError as error:  # The server no longer knows it.
            raise ErasedError(str(error)) from error
        if digest_of(data) != entry.sha256:
            raise TamperedError(
                f"The server's copy of the sample {entry.id} is damaged. "
                f"Run `edgefleet sample delete {self.name} {entry.id}`."
            )
        return data


def _with_sure_points(item: Prediction) -> Prediction:
    if not item.keypoints:
        return item
    points = tuple((x, y, score * (score >= SURE_POINT)) for x, y, score in item.keypoints)
    return replace(item, keypoints=points)


def _shows_something(item: Prediction) -> bool:
    if item.mask:
        return masks.is_valid(item.mask) and masks.area(item.mask) > 0
    return item.keypoints is None or any(it[2] > 0 for it in item.keypoints)
