"""What keeping and judging samples needs to know of an installed release."""

from functools import lru_cache
from typing import NamedTuple

from edgefleet_agent.samples.inspector import TaskOf
from edgefleet_agent.state.slots import Slots
from edgefleet_ota.messages import Installed


class Release(NamedTuple):
    task: TaskOf
    input_kind: str
    has_own_answers: bool  # No other model or code adds to them, which no truth would judge.
    model_bytes: int


class Releases:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.get = lru_cache(maxsize=32)(self._read)

    def _read(self, model: str, installed: Installed) -> Release:
        self._slots.check_description(model, installed)
        artifact = self._slots.artifact(model, installed)
        manifest, spec = artifact.manifest, artifact.manifest.pipeline
        task = TaskOf(spec.task, spec.output, tuple(artifact.labels()))
        is_own = not (manifest.parts or any(it.may_rewrite for it in manifest.steps))
        return Release(task, spec.input_kind, is_own, manifest.model_bytes)
