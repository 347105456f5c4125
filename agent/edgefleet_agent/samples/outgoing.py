"""The one way by which a picture or a sample is made ready to leave the device.

Whatever cannot be hidden as the device's own file demands, stays.
"""

import time
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from edgefleet_agent.samples.files import PICTURES
from edgefleet_agent.samples.inspector import Hidden, Hide
from edgefleet_agent.samples.keeper import Samples
from edgefleet_agent.samples.store import Kept
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.serving.wire import File
from edgefleet_agent.sharing import Limits, Regions, names_of
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.samples import MAX_INPUT_BYTES, MAX_SAMPLE_BYTES, Answer
from edgefleet_targets.tasks import Prediction, Tuning
from edgefleet_targets.tracking.rules import contains
from edgefleet_targets.tracking.tracker import Box

# Far under any that a site serves with: an input is often kept because the model was unsure.
BLUR_THRESHOLD = 0.05
IDLE_WAIT_SECONDS = 2


class WithheldError(EdgefleetError):
    code = "withheld"


class Outgoing:
    def __init__(self, samples: Samples, dispatchers: Dispatchers) -> None:
        self._store, self._inspector = samples.store, samples.inspector
        self._limits_for, self._dispatchers = samples.limits_for, dispatchers

    def limits_now(self, camera: str | None = None) -> Limits:
        if (limits := self._limits_for(camera)) is None:
            raise WithheldError(
                "No picture or other input leaves this device. "
                "To allow it, set share_inputs = true in its agent.toml."
            )
        return limits

    def picture(self, jpeg: bytes, camera: str, model: str) -> bytes:
        limits = [self.limits_now(camera)]
        return self._hidden(jpeg, model, limits, ())[1] if names_of(limits) else jpeg

    def sample(self, kept: Kept) -> bytes:
        """Encodes a sample, under both the limits that held when it was taken and today's.

        It leaves out the input if the server has that.
        """
        sample, then = kept.about.sample, kept.about.limits
        if then is None:
            raise WithheldError("It was taken while nothing could leave this device.")
        limits, data = list({then: 0, self.limits_now(sample.camera): 0}), kept.data
        if names := names_of(limits):
            if sample.input_kind != PICTURES:
                raise WithheldError("Its [sharing] limits pictures, so no other input leaves it.")
            said = (*sample.predictions, *(sample.truth or ()))
            size, data = self._hidden(data, sample.model, limits, said)
            truth = sample.truth
            sample = replace(
                sample,
                suffix=".jpg",
                limits=names,
                predictions=_shown(sample.predictions, limits, size),
                # Without its values, a truth would say that nothing was there.
                truth=None if truth and truth[0].values else truth and _shown(truth, limits, size),
                other=(other := sample.other)
                and replace(other, predictions=_shown(other.predictions, limits, size)),
            )
        encoded = msgspec.msgpack.encode(sample if kept.was_sent else replace(sample, data=data))
        if len(data) > MAX_INPUT_BYTES or len(encoded) > MAX_SAMPLE_BYTES:
            raise WithheldError("A sample is too large to send.")
        return encoded

    def all_waiting(self, problems: list[str]) -> Iterator[tuple[bytes, float]]:
        """Yields each sample that the server lacks and may get, with its age."""
        for model in self._store.totals():
            for name, _ in self._store.waiting(model):
                try:
                    if kept := self._store.get(model, name):
                        yield self.sample(kept._replace(was_sent=False)), kept.about.taken.age
                except WithheldError as error:
                    problems.append(str(error))

    def _hidden(
        self, data: bytes, model: str, limits: Sequence[Limits], said: Answer
    ) -> tuple[tuple[int, int], bytes]:
        if () in _regions(limits):
            raise WithheldError(
                "Its [sharing] gives this picture no region, so it stays. "
                "Add its camera to sharing.camera_regions, or set sharing.regions."
            )
        boxes: list[Box] = []
        for it in limits:
            if classes := _blurred([it]):
                found = (*self._find(it.blur_model or model, classes, data), *said)
                boxes += [p.box for p in found if p.box and p.label.casefold() in classes]
        try:
            hidden, jpeg = self._inspector.ask(Hide(_regions(limits), boxes), Hidden, data)
        except EdgefleetError as error:
            raise WithheldError("A picture's parts could not be hidden, so it stays.") from error
        return hidden.size, jpeg

    def _find(self, model: str, classes: set[str], data: bytes) -> list[Prediction]:
        dispatcher = self._dispatchers.all.get(model)
        if not (dispatcher and (running := dispatcher.active)):
            raise WithheldError(f"Nothing can be blurred, as {model} is not loaded.")
        loaded = running.worker.loaded
        lacking = classes - {it.casefold() for it in loaded.contract.labels}
        if lacking or not loaded.boxes_cover_all or loaded.may_rewrite:
            raise WithheldError(
                f"{model} cannot find {min(lacking or classes)[:40]!r} to blur. "
                "Name a plain detector as sharing.blur_model."
            )
        deadline = time.monotonic() + IDLE_WAIT_SECONDS
        while dispatcher.is_busy(running) and time.monotonic() < deadline:
            time.sleep(0.005)
        try:
            tuning = Tuning(score_threshold=BLUR_THRESHOLD)
            _, body = dispatcher.ask_uncounted(running, File(), data, tuning)
        except EdgefleetError as error:
            raise WithheldError(f"{model} failed to find what to blur.") from error
        return msgspec.json.decode(body, type=list[Prediction])


def _blurred(limits: Sequence[Limits]) -> set[str]:
    return {label.strip().casefold() for it in limits for label in it.blur}


def _regions(limits: Sequence[Limits]) -> list[Regions]:
    return [it.regions for it in limits if it.regions is not None]


def _shown(answer: Answer, limits: Sequence[Limits], size: tuple[int, int]) -> Answer:
    """Only classes and boxes, from inside the regions. The rest may show what is hidden."""

    def is_shown(box: Box) -> bool:
        centre = (box[0] + box[2]) / 2 / size[1], (box[1] + box[3]) / 2 / size[0]
        return all(any(contains(it, centre) for it in each) for each in _regions(limits))

    return tuple(
        Prediction(it.index, it.label, it.score, it.box, corners=it.corners)
        for it in answer
        if it.values is None and it.index >= 0 and (it.box is None or is_shown(it.box))
    )
