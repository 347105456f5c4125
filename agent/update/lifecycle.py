"""Every step of an update, as one table and functions without I/O.

A restart is an ordinary event. Power cuts are normal here, and say nothing about a model.
"""

from enum import Enum, auto

import msgspec
from msgspec.structs import replace

from ota.assignment import Limits, Order
from ota.messages import Installed, Problem


class Phase(Enum):
    STEADY = "steady"
    FETCHING = "fetching"  # Downloading and verifying, while the old release serves.
    PROVING = "proving"  # Loaded beside the old release, and answering its known answers.
    TRIAL = "trial"  # Serving, watched closely, with the old release kept ready.


class Event(Enum):
    NEEDED = auto()  # By an order, or to repair what is installed.
    CALLED_OFF = auto()  # By a newer order or a rollback.
    FETCHED = auto()
    PROVED = auto()
    FAILED = auto()
    HEALTHY = auto()
    RESTARTED = auto()


TRANSITIONS = {
    **{(phase, Event.NEEDED): Phase.FETCHING for phase in Phase},
    **{(phase, Event.CALLED_OFF): Phase.STEADY for phase in Phase},
    (Phase.STEADY, Event.RESTARTED): Phase.STEADY,
    (Phase.FETCHING, Event.FETCHED): Phase.PROVING,
    (Phase.FETCHING, Event.FAILED): Phase.STEADY,
    (Phase.FETCHING, Event.HEALTHY): Phase.FETCHING,  # The trial of the release before this one.
    (Phase.FETCHING, Event.RESTARTED): Phase.FETCHING,
    (Phase.PROVING, Event.PROVED): Phase.STEADY,
    (Phase.PROVING, Event.FAILED): Phase.STEADY,
    (Phase.PROVING, Event.HEALTHY): Phase.PROVING,
    (Phase.PROVING, Event.RESTARTED): Phase.FETCHING,
    (Phase.TRIAL, Event.HEALTHY): Phase.STEADY,
    (Phase.TRIAL, Event.RESTARTED): Phase.TRIAL,
}


class ModelState(msgspec.Struct, frozen=True, kw_only=True):
    phase: Phase = Phase.STEADY
    order: Order = Order(attempt=0)
    failure: Problem | None = None  # While it is set, the order is not tried again.
    bytes_received: int = 0
    interruptions: int = 0  # Restarts in a row while proving.

    current: Installed | None = None
    limits: Limits = Limits()  # Those that `current` was installed under.
    untried: bool = False  # `current` has not finished its trial.
    compromise: str | None = None  # Why `current` is not the order's first choice.
    fallbacks: tuple[Installed, ...] = ()  # Newest first. Two during a trial, then one.
    withdrawn: tuple[str, ...] = ()

    @property
    def held(self) -> tuple[Installed, ...]:
        return (self.current, *self.fallbacks) if self.current else self.fallbacks

    @property
    def order_unmet(self) -> bool:
        wanted = {choice.manifest for choice in self.order.choices}
        met = self.current is not None and self.current.manifest in wanted
        return bool(wanted) and not met and not self.failure


def step(model: ModelState, event: Event) -> ModelState:
    phase = TRANSITIONS[model.phase, event]
    # With no update under way, a release that has not finished its trial is on trial.
    return replace(model, phase=Phase.TRIAL if phase is Phase.STEADY and model.untried else phase)


def ordered(model: ModelState, order: Order, withdrawn: tuple[str, ...]) -> ModelState:
    if order.version in withdrawn:
        order = Order(order.attempt)
    sound = tuple(held for held in model.fallbacks if held.version not in withdrawn)
    model = replace(model, withdrawn=withdrawn, fallbacks=sound)
    if order == model.order:
        return model
    if order.attempt != model.order.attempt:
        model = replace(model, failure=None, bytes_received=0, interruptions=0)
    model = replace(model, order=order)
    if model.current and model.current.version == order.version:
        model = replace(model, limits=order.limits)
    return step(model, Event.NEEDED if model.order_unmet else Event.CALLED_OFF)


def restarted(model: ModelState) -> ModelState:
    interruptions = model.interruptions + (model.phase is Phase.PROVING)
    return step(replace(model, interruptions=interruptions), Event.RESTARTED)


def switched(model: ModelState, new: Installed, compromise: str | None) -> ModelState:
    old = model.current
    if old is None or old.version != new.version:
        keep_old = old and not model.order.rollback and old.version not in model.withdrawn
        earlier = model.held if keep_old else model.fallbacks
        others = [held for held in earlier if held.version != new.version]
        # The latest, for a rollback; and the oldest, which is the last to have passed a trial.
        fallbacks = tuple(dict.fromkeys(others[:1] + others[-1:]))
        model = replace(
            model, fallbacks=fallbacks, limits=model.order.limits, untried=not model.order.rollback
        )
    return step(replace(model, current=new, compromise=compromise, interruptions=0), Event.PROVED)


def failed(model: ModelState, problem: Problem) -> ModelState:
    return step(replace(model, failure=problem), Event.FAILED)


def committed(model: ModelState) -> ModelState:
    return step(replace(model, untried=False, fallbacks=model.fallbacks[:1]), Event.HEALTHY)


def reverted(model: ModelState, to: Installed, problem: Problem) -> ModelState:
    """Back to a fallback. An order for some other release still goes ahead."""
    left = model.current
    older = model.fallbacks[model.fallbacks.index(to) + 1 :]
    model = replace(model, current=to, fallbacks=older, untried=False, compromise=None)
    if model.order.version is None or (left and model.order.version == left.version):
        model = replace(model, failure=problem)
    # The limits were set for the release that is going, and could lock its fallback out.
    model = replace(model, limits=Limits())
    return step(model, Event.NEEDED if model.order_unmet else Event.CALLED_OFF)
