"""When the previous release may answer instead, and whose fault a failure was. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgefleet_agent.serving.wire import Contract, Infer, Request
from edgefleet_agent.serving.worker import CrashedError, FailedError, HungError, ModelInstance
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison.contract import (
    columns_in_other_units,
    hears_differently,
    scales_pixels_differently,
    scales_rows_differently,
)
from edgefleet_targets.rows.spec import Usual


def may_stand_in(old: Contract, new: Contract, *, is_raw: bool, accepted: bool) -> bool:
    """Whether a caller would understand the old release's answer as it is meant.

    A caller of /v2 (`is_raw`) reads classes by their place, and prepares its own pixels. If changes
    were `accepted`, callers have moved to the new contract. If not, they may still be on the old.
    """
    if accepted and _has_other_units(old, new):
        return False
    if is_raw:
        same_places = new.labels[: len(old.labels)] == old.labels
        same_tensors = old.signature == new.signature or not accepted
        rescaled = scales_pixels_differently(old.image, new.image)
        rescaled |= hears_differently(old.audio, new.audio)
        rescaled |= scales_rows_differently(old.rows, new.rows)
        same_columns = not (old.rows and new.rows) or old.rows.columns == new.rows.columns
        return same_places and same_tensors and same_columns and not rescaled
    same_kind = (old.task, old.input_kind) == (new.task, new.input_kind)
    return not accepted or (same_kind and set(old.labels) <= set(new.labels))


def _has_other_units(old: Contract, new: Contract) -> bool:
    """Whether readings or a regression's values mean something else, or the values are others."""
    if old.rows and new.rows and any(columns_in_other_units(old.rows, new.rows)):
        return True
    is_known = bool(old.values and new.values)
    return is_known and (
        len(old.values) != len(new.values) or any(map(Usual.is_unlike, old.values, new.values))
    )


@dataclass(frozen=True)
class Failure:
    running: ModelInstance
    error: InputError | ModelError

    @property
    def is_a_crash(self) -> bool:
        return isinstance(self.error, CrashedError)

    @property
    def is_a_death(self) -> bool:
        """Whether it is a crash that was no hang."""
        return self.is_a_crash and not isinstance(self.error, HungError)

    @property
    def is_broken(self) -> bool:
        """Whether it fails its known input too. Its failure then says nothing of the request."""
        return isinstance(self.error, FailedError) and not self.error.still_works

    @property
    def summary(self) -> str:
        """A sentence for the server. The error's own message may quote the input, so it stays."""
        if isinstance(self.error, FailedError):
            return self.error.summary
        return "It refused a request that the release before it takes."


def callers_error(request: Request, failures: Sequence[Failure]) -> InputError | None:
    """What to tell the caller, if its input was at fault. That is no evidence against a model."""
    first = failures[0]
    if isinstance(first.error, InputError):
        return first.error
    if any(it.is_broken for it in failures):
        return None
    both_failed = failures[-1].running.installed != first.running.installed
    # A picture or a text that we prepared is always a valid input. A caller's own tensors need
    # not be: an id may lie outside the model's table.
    takes = first.running.worker.loaded.contract.input_kind
    is_raw = isinstance(request, Infer) or takes in ("tensors", "rows")
    if both_failed or (is_raw and not any(it.is_a_crash for it in failures)):
        return InputError(f"The model cannot compute with this input. {first.error}")
    return None
