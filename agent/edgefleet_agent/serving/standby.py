"""Decides whether the previous release may answer for the current one. No I/O."""

from edgefleet_agent.serving.wire import Contract
from edgefleet_ota.comparison.contract import scales_pixels_differently


def may_stand_in(old: Contract, new: Contract, *, is_raw: bool, accepted: bool) -> bool:
    """Whether a caller would understand the old release's answer as it is meant.

    A caller of /v2 (`is_raw`) reads classes by their place, and prepares its own pixels. If changes
    were `accepted`, callers have moved to the new contract. If not, they may still be on the old.
    """
    if is_raw:
        same_places = new.labels[: len(old.labels)] == old.labels
        same_tensors = old.signature == new.signature or not accepted
        return same_places and same_tensors and not scales_pixels_differently(old.image, new.image)
    same_kind = (old.task, old.input_kind) == (new.task, new.input_kind)
    return not accepted or (same_kind and set(old.labels) <= set(new.labels))
