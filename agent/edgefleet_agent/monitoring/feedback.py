"""The truth that applications post for earlier predictions. It is scored here, and counted.

A prediction's id holds its artifact and its first class. For a model that gives one class, that
is the whole answer, so its label may come after a restart. Other models' latest answers are kept.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from edgefleet_agent.samples.files import NotKeptError
from edgefleet_agent.samples.inspector import Judge, Judged
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.samples.store import NoRoomError
from edgefleet_agent.serving.call import PREDICTION_ID, Served, sample_id
from edgefleet_common.errors import InputError
from edgefleet_ota.messages import Installed
from edgefleet_ota.samples import Answer
from edgefleet_ota.telemetry import Feedback
from edgefleet_targets.tasks import Prediction, label_of
from edgefleet_targets.tasks.truths import classes_meant

REMEMBERED_IDS = 10_000  # So that a repeated post is counted once.
ANSWERS_BYTES, LARGEST = 2 * 2**20, 2**18
_OVERHEAD = 200  # Bytes, for each answer that is kept.


class Told(NamedTuple):
    """What came of a posted truth."""

    truth: Answer
    rightness: float | None  # From 0 to 1. None if the answer has been forgotten.
    is_kept: bool  # With its input, as a sample.


class LabelFeedback:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._lock = threading.Lock()
        self._answers: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._seen: OrderedDict[str, None] = OrderedDict()
        self._counts: dict[tuple[str, Installed], tuple[int, float]] = {}

    def remember(self, served: Served) -> None:
        if served.reply.answer.is_one_class or served.is_raw or len(served.reply.body) > LARGEST:
            return
        answer = served.predictions
        with self._lock:
            self._answers[served.reply.id] = answer
            self._bytes += len(answer) + _OVERHEAD
            while self._bytes > ANSWERS_BYTES:
                self._bytes -= len(self._answers.popitem(last=False)[1]) + _OVERHEAD

    def post(
        self,
        model: str,
        held: Sequence[Installed],
        name: str,
        given: object,
        by: str,
        *,
        is_one_class: bool,
    ) -> Told:
        """Takes the truth for a prediction, or for a sample by its own id.

        The second is not counted: rules choose the hard inputs, which says little of the rest.
        """
        match = PREDICTION_ID.fullmatch(name)
        installed = next((it for it in held if match and it.manifest.startswith(match[1])), None)
        about = self._samples.store.about(model, sample_id(name))
        if not held or not (installed or about):
            raise InputError(
                f"That is not the id of a prediction by a release of {model} held here, "
                "nor of a sample."
            )
        answer = msgspec.json.encode(about.sample.predictions) if about else self._answers.get(name)
        first = int(match[2]) if match and installed and match[2] != "none" else None
        task = self._samples.releases.get(model, installed or held[0]).task
        if is_one_class and first is not None and type(given) in (str, int):
            classes = classes_meant(task.labels, given)  # type: ignore[arg-type]
            truth = (Prediction(classes[0], label_of(classes[0], task.labels), 1.0),)
            judged = Judged(truth, float(first in classes))
        else:
            question, posted = Judge(task, answer, first), msgspec.json.encode(given)
            judged, _ = self._samples.inspector.ask(question, Judged, posted)
        if installed and judged.counts and judged.rightness is not None:
            self._count(model, installed, name, judged.rightness)
        with suppress(NotKeptError, NoRoomError):
            self._samples.collector.keep(model, sample_id(name), judged.truth, by)
            return Told(judged.truth, judged.rightness, True)
        return Told(judged.truth, judged.rightness, False)

    def take(self) -> list[Feedback]:
        """Parts of a right answer are carried over, so that the counts stay whole and add up."""
        with self._lock:
            counts = {key: it for key, it in self._counts.items() if it[0]}
            whole = {key: min(max(0, round(right)), n) for key, (n, right) in counts.items()}
            self._counts |= {key: (0, counts[key][1] - it) for key, it in whole.items()}
        return [
            Feedback(model, it.version, it.target, counts[model, it][0], right)
            for (model, it), right in whole.items()
        ]

    def _count(self, model: str, installed: Installed, name: str, rightness: float) -> None:
        with self._lock:
            if name not in self._seen:
                self._seen[name] = None
                labelled, right = self._counts.get((model, installed), (0, 0))
                self._counts[model, installed] = labelled + 1, right + rightness
            if len(self._seen) > REMEMBERED_IDS:
                self._seen.popitem(last=False)
