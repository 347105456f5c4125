"""True labels that applications post for earlier predictions. Only the counts leave the device.

A prediction's id holds its artifact and class, so a label may come after a restart, and nothing
has to be kept for the many predictions that never get one.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence

from edgefleet_agent.serving.call import PREDICTION_ID
from edgefleet_agent.state.slots import Slots
from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_ota.messages import Installed
from edgefleet_ota.telemetry import Feedback
from edgefleet_targets.tasks import label_of

REMEMBERED_IDS = 10_000  # So that a repeated post is counted once.


class LabelFeedback:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._lock = threading.Lock()
        self._seen: OrderedDict[str, bool] = OrderedDict()
        self._counts: dict[tuple[str, Installed], tuple[int, int]] = {}

    def post(
        self, model: str, held: Sequence[Installed], prediction: str, label: str | int
    ) -> tuple[bool, str]:
        """Records a true label, once. Returns whether the prediction was right, and the name."""
        match = PREDICTION_ID.fullmatch(prediction)
        installed = next((it for it in held if match and it.manifest.startswith(match[1])), None)
        if match is None or installed is None:
            raise InputError(
                f"That is not the id of a prediction by a release of {model} held here."
            )
        names = self._slots.artifact(model, installed).labels()
        classes = _classes(model, names, label)
        correct = match[2] in map(str, classes)
        with self._lock:
            if prediction not in self._seen:
                self._seen[prediction] = correct
                labelled, right = self._counts.get((model, installed), (0, 0))
                self._counts[model, installed] = labelled + 1, right + correct
            if len(self._seen) > REMEMBERED_IDS:
                self._seen.popitem(last=False)
            return self._seen[prediction], label_of(classes[0], names)

    def take(self) -> list[Feedback]:
        with self._lock:
            counts, self._counts = self._counts, {}
        return [Feedback(model, it.version, it.target, *n) for (model, it), n in counts.items()]


def _classes(model: str, labels: Sequence[str], label: str | int) -> list[int]:
    """The indexes of the classes that a label means. Several classes may share a name."""
    names = [name.strip().casefold() for name in labels]
    wanted = str(label).strip().casefold()
    if isinstance(label, str) and wanted in names:
        return [index for index, name in enumerate(names) if name == wanted]
    if re.fullmatch(r"[0-9]{1,9}", wanted) and (not names or int(wanted) < len(names)):
        return [int(wanted)]
    advice = suggestion(wanted[:100], names)[:200] if names else "Give its index."
    raise InputError(f"{model} has no class {wanted[:100]!r}. {advice}")
