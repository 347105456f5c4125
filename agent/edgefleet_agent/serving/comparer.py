"""Compares the answers of one of a candidate's models with those of the old release's."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from edgefleet_agent.serving.wire import Answer, BeginComparison
from edgefleet_common.errors import EdgefleetError, InputError, ModelError
from edgefleet_ota.comparison import ACCEPT, FEWEST_SAMPLES, FLOOR, Pair, agreement, is_under
from edgefleet_ota.comparison.contract import (
    Side,
    is_comparable,
    other_settings,
    scales_pixels_differently,
    with_old_audio,
)
from edgefleet_ota.comparison.recorded import compact
from edgefleet_ota.comparison.verdict import least_gain
from edgefleet_ota.messages import MAX_TEXT, Problem
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.programs import MAIN
from edgefleet_targets.tasks import Predictions

TRIED_INPUTS = 40  # With each other setting. One that is ahead is tried until that is settled.
KEPT_PAIRS = 200
LONGEST_RUN = 4  # Of one disagreement. More is a still scene, and no more evidence.
ALIKE = 0.1  # The distance of two answers that are as good as the same.
V2_CALLERS_AGREE = 0.85
LOOK_EVERY = 10  # Inputs.

Answerer = Callable[[Pipeline], Predictions]


class Comparer:
    def __init__(self, old: Side, own: Side, pipeline: Pipeline, request: BeginComparison) -> None:
        self._old, self._own, self._pipeline, self._request = old, own, pipeline, request
        self._comparable = is_comparable(self._old, self._own)
        # The old release's task matters only if it is the same, and may be a plugin that has gone.
        self._old_task = self._old.task if self._old.has_task else pipeline.task
        tries_settings = request.judge and not request.vouched and self._comparable
        self._others = self._other_pipelines() if tries_settings else {}
        self._last: Pair = (), ()
        self._repeats = 0
        self._reset()

    @property
    def _is_in_doubt(self) -> bool:
        """Whether another setting agrees better so far, and more inputs could confirm it."""
        own = agreement.mean_of(self._own_shares) or 0
        ahead = ((agreement.mean_of(it) or 0) - own for it in self._other_shares.values())
        is_open = len(self._pairs) < KEPT_PAIRS
        return is_open and max(ahead, default=0) >= agreement.LEAST_GAIN / 2

    def fault_on_known(
        self,
        cases: Iterable[tuple[bytes, Predictions]],
        answer: Callable[[bytes, Pipeline], Predictions],
    ) -> Problem | None:
        """Looks for a fault on the old release's known inputs, with its answers to them.

        Those inputs are not typical ones, so low agreement on them is no fault by itself.
        """
        for data, old in cases:
            with suppress(EdgefleetError):
                self._keep(old, answer(data, self._pipeline), partial(answer, data))
        fault = self._fault(typical=False)
        self._reset()
        return fault

    def add(self, old: Predictions, new: Predictions, again: Answerer | None) -> Answer:
        """Gives their agreement on one input, their first labels, and any fault that shows by now.

        `again` answers the same input with another pipeline, where preparing it is our work.
        """
        if not self._comparable:
            return Answer(0, 0, agreement=0.0)
        task, fault = self._pipeline.task, None
        old = agreement.with_new_names(self._old_task, task, old)
        share = task.agreement(old, new)
        if share is None or (share < FLOOR and self._is_tie_or_repeat(old, new)):
            return Answer(0, 0, in_doubt=self._is_in_doubt)
        if self._request.judge and len(self._pairs) < KEPT_PAIRS:
            self._keep(old, new, again)
            fault = self._fault(typical=True) if len(self._pairs) % LOOK_EVERY == 0 else None
        self._last = old, new
        labels = (old[0].label, new[0].label) if task.is_one_class and old and new else None
        return Answer(0, 0, agreement=share, labels=labels, in_doubt=self._is_in_doubt, fault=fault)

    def _is_tie_or_repeat(self, old: Predictions, new: Predictions) -> bool:
        """Whether a disagreement is only a near tie, or the last one yet again."""
        if self._request.every_input:
            return False
        distance = self._pipeline.task.distance
        again = max(distance(self._last[0], old), distance(self._last[1], new)) < ALIKE
        self._repeats = self._repeats + 1 if again else 0
        return self._repeats >= LONGEST_RUN or bool(old and new and distance(old, new) < ALIKE)

    def _reset(self) -> None:
        self._pairs: list[Pair] = []
        self._raw_shares: list[float | None] = []  # Of requests to /v2.
        self._own_shares: list[float | None] = []
        self._other_shares: dict[str, list[float | None]] = {it: [] for it in self._others}

    def _keep(self, old: Predictions, new: Predictions, again: Answerer | None) -> None:
        task = self._pipeline.task
        old = agreement.with_new_names(self._old_task, task, old)
        self._pairs.append((compact(old), compact(new)))
        if again is None:
            self._raw_shares.append(task.agreement(old, new))
        elif len(self._own_shares) < TRIED_INPUTS or self._is_in_doubt:
            self._own_shares.append(task.agreement(old, new))
            for setting, pipeline in self._others.items():
                try:
                    self._other_shares[setting].append(task.agreement(old, again(pipeline)))
                except (InputError, ModelError):
                    self._other_shares[setting].append(0.0)

    def _fault(self, *, typical: bool) -> Problem | None:
        task, own = self._pipeline.task, self._own_shares
        settings = (
            agreement.correction(setting, other, own)
            for setting, other in self._other_shares.items()
            if agreement.is_clearly_higher(other, own, least_gain(setting.split()))
        )
        order = agreement.wrong_order(task, self._old.labels, self._pairs, typical=typical)
        found = self._v2_callers_fault() or agreement.best_correction(*settings, order)
        found = found or (agreement.collapse(task, self._pairs) if typical else None)
        where = "On this device's inputs" if typical else "On the old release's known inputs"
        which = f", in the part {self._own.part!r}" * (self._own.part != MAIN)
        return problem_of("disagrees", f"{where}{which}: {found}") if found else None

    def _v2_callers_fault(self) -> str | None:
        """Reports a release that needs other pixels than callers of /v2 still send."""
        old, own, shares = self._old.pipeline, self._own.pipeline, self._raw_shares
        is_rescaled = self._own.part == MAIN and scales_pixels_differently(old.image, own.image)
        if len(shares) < FEWEST_SAMPLES // 2 or not is_rescaled:
            return None
        if not is_under(V2_CALLERS_AGREE, mean := agreement.mean_of(shares) or 0, len(shares)):
            return None
        needs = " and ".join(other_settings(own, old).values())
        return f"It needs {needs}, which callers of /v2 do not send. It agrees {mean:.0%} there."

    def _other_pipelines(self) -> dict[str, Pipeline]:
        """The same model with swapped colours, the old release's scaling, or its crop.

        A model of sound is tried with the old release's features.
        """
        spec, was = self._pipeline.spec, self._old.pipeline.image
        if heard := with_old_audio(spec, self._old.pipeline):
            setting = " and ".join(other_settings(heard, spec).values())
            return {setting: Pipeline(heard, self._own.labels, self._pipeline.runtime)}
        if not spec.image or not was or was.channels != spec.image.channels:
            return {}
        swapped = {"rgb": "bgr", "bgr": "rgb"}.get(spec.image.color, spec.image.color)
        images = (
            replace(spec.image, color=swapped),
            replace(spec.image, color=was.color, range=was.range, mean=was.mean, std=was.std),
            replace(spec.image, resize=was.resize, crop_fraction=was.crop_fraction),
        )
        return {
            " and ".join(other_settings(other, spec).values()): Pipeline(
                other, self._own.labels, self._pipeline.runtime
            )
            for other in (replace(spec, image=image) for image in images)
            if other != spec
        }


def problem_of(code: str, sentence: str) -> Problem:
    return Problem(code, f"{sentence[: MAX_TEXT - len(ACCEPT) - 20]} {ACCEPT}")
