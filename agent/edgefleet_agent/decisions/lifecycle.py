"""Every step of a model's update: one table of phases, and a function for each change of record.

A restart is an ordinary event. Power cuts are normal here, and say nothing about a model.
`install` decides which step a new release takes next, and `health` does so for one that serves.
"""

from collections.abc import Sequence
from enum import Enum, auto

import msgspec
from msgspec.structs import replace

from edgefleet_ota.assignment import Choice, Limits, Order, TimingRequest
from edgefleet_ota.messages import MAX_TEXT, Agreement, Installed, Problem


class Phase(Enum):
    STEADY = "steady"
    FETCHING = "fetching"  # Downloading and verifying, while the old release serves.
    PROVING = "proving"  # Loaded beside the old release, and answering its known answers.
    SHADOWING = "shadowing"  # Seeing live inputs, while the old release answers them.
    TRIAL = "trial"  # Serving, watched closely, with the old release kept ready.


class Event(Enum):
    NEEDED = auto()  # By an order, or to repair what is installed.
    CANCELLED = auto()  # By a newer order or a rollback.
    FETCHED = auto()
    SHADOWED = auto()
    PROVED = auto()
    FAILED = auto()
    HEALTHY = auto()
    RESTARTED = auto()


TRANSITIONS = {
    **{(phase, Event.NEEDED): Phase.FETCHING for phase in Phase},
    **{(phase, Event.CANCELLED): Phase.STEADY for phase in Phase},
    (Phase.STEADY, Event.RESTARTED): Phase.STEADY,
    (Phase.FETCHING, Event.FETCHED): Phase.PROVING,
    (Phase.FETCHING, Event.FAILED): Phase.STEADY,
    (Phase.FETCHING, Event.HEALTHY): Phase.FETCHING,  # The trial of the release before this one.
    (Phase.FETCHING, Event.RESTARTED): Phase.FETCHING,
    (Phase.PROVING, Event.PROVED): Phase.STEADY,
    (Phase.PROVING, Event.FAILED): Phase.STEADY,
    (Phase.PROVING, Event.HEALTHY): Phase.PROVING,
    (Phase.PROVING, Event.RESTARTED): Phase.FETCHING,
    (Phase.PROVING, Event.SHADOWED): Phase.SHADOWING,
    (Phase.SHADOWING, Event.PROVED): Phase.STEADY,
    (Phase.SHADOWING, Event.FAILED): Phase.STEADY,
    (Phase.SHADOWING, Event.HEALTHY): Phase.SHADOWING,
    (Phase.SHADOWING, Event.RESTARTED): Phase.FETCHING,
    (Phase.TRIAL, Event.HEALTHY): Phase.STEADY,
    (Phase.TRIAL, Event.RESTARTED): Phase.TRIAL,
}


class ModelState(msgspec.Struct, frozen=True, kw_only=True):
    """One model's record in `state.json`. A `name=` is the key under which a field is stored."""

    phase: Phase = Phase.STEADY
    order: Order = Order(attempt=0)
    failure: Problem | None = None  # While it is set, the order is not tried again.
    bytes_received: int = 0
    interruptions: int = 0  # Restarts in a row while proving.
    staged: Installed | None = None  # Verified, so shadowing can begin again with no network.
    agreement: Agreement | None = None

    current: Installed | None = None
    limits: Limits = Limits()  # Those that `current` was installed under.
    untried: bool = False  # `current` has not finished its trial.
    proved_threads: int | None = None  # With which `current` was proved.
    # Why `current` is not the order's first choice.
    fallback_reason: str | None = msgspec.field(default=None, name="compromise")
    fallbacks: tuple[Installed, ...] = ()  # The release before, and the last that passed a trial.
    proven: tuple[str, ...] = ()  # The versions, among those held, that have passed one.
    # The artifacts that `current` was chosen from.
    choices: tuple[Choice, ...] = msgspec.field(default=(), name="siblings")
    # An order offers `current` again, but prefers another artifact of the same release.
    wants_better_artifact: bool = msgspec.field(default=False, name="seeks_better")
    # Why `current` cannot be loaded again.
    repair_failure: Problem | None = msgspec.field(default=None, name="beyond_repair")
    withdrawn: tuple[str, ...] = ()
    taken_back: tuple[str, ...] = ()  # By rollbacks, as the latest assignment lists them.
    accelerators: tuple[str, ...] = ()  # Those that hold one model at a time, and are this one's.
    threads: dict[str, int] = {}  # By manifest, as orders have given them.

    timing: TimingRequest | None = None
    timed: int = 0  # The last request that it answered.
    timing_interruptions: int = 0
    faster: tuple[Installed, ...] = ()  # Than `current`, by that timing. Their files are kept.

    @property
    def held(self) -> tuple[Installed, ...]:
        """The artifacts that the device keeps, newest first."""
        return (self.current, *self.fallbacks) if self.current else self.fallbacks

    @property
    def earlier(self) -> tuple[Installed, ...]:
        """The fallbacks of other versions.

        Before those may come another artifact of `current`'s version, until `current` has passed
        the trial that began when it took that one's place.
        """
        version = self.current.version if self.current else None
        return tuple(it for it in self.fallbacks if it.version != version)

    @property
    def order_unmet(self) -> bool:
        wanted = {choice.manifest for choice in self.order.choices}
        met = self.current is not None and self.current.manifest in wanted
        return bool(wanted) and not met and not self.failure

    @property
    def is_updating(self) -> bool:
        return self.phase not in (Phase.STEADY, Phase.TRIAL)

    @property
    def has_candidate(self) -> bool:
        """Whether a new artifact is loaded beside the one that serves."""
        return self.phase in (Phase.PROVING, Phase.SHADOWING)


def step(model: ModelState, event: Event) -> ModelState:
    phase = TRANSITIONS[model.phase, event]
    # With no update under way, a release that has not finished its trial is on trial.
    return replace(model, phase=Phase.TRIAL if phase is Phase.STEADY and model.untried else phase)


def ordered(model: ModelState, order: Order, withdrawn: tuple[str, ...]) -> ModelState:
    """An assignment has brought this order, which may be the one already in force."""
    if order.version in withdrawn:
        order = Order(order.attempt)
    allowed = tuple(held for held in model.fallbacks if held.version not in withdrawn)
    model = replace(model, withdrawn=withdrawn, fallbacks=allowed)
    if order == model.order:
        return model
    if order.attempt != model.order.attempt:
        model = replace(model, failure=None, bytes_received=0, interruptions=0, agreement=None)
    model = replace(model, order=order, staged=None, wants_better_artifact=False)
    threads = {it.manifest: model.threads.get(it.manifest, 0) for it in model.held}
    threads |= {it.manifest: it.threads for it in order.choices}
    model = replace(model, threads={manifest: it for manifest, it in threads.items() if it})
    if model.current and model.current.version == order.version:
        others = [choice.manifest for choice in order.choices[1:]]
        better = model.current.manifest in others and not order.rollback
        model = replace(model, limits=order.limits, choices=order.choices)
        model = replace(model, wants_better_artifact=better)
    needed = model.order_unmet or model.wants_better_artifact
    return step(model, Event.NEEDED if needed else Event.CANCELLED)


def removed(model: ModelState, attempt: int) -> ModelState:
    """The device holds nothing of the model from now on. It still refuses what was withdrawn."""
    return ModelState(order=Order(attempt, remove=True), withdrawn=model.withdrawn)


def taken_back(model: ModelState, versions: tuple[str, ...]) -> ModelState:
    """The device will not fall back on these versions. One that it is ordered to run is exempt."""
    versions = tuple(it for it in versions if it != model.order.version)
    allowed = tuple(held for held in model.fallbacks if held.version not in versions)
    return replace(model, taken_back=versions, fallbacks=allowed)


def restarted(model: ModelState) -> ModelState:
    interruptions = model.interruptions + (model.phase is Phase.PROVING)
    return step(replace(model, interruptions=interruptions), Event.RESTARTED)


def repair_needed(model: ModelState) -> ModelState:
    """`current` must be fetched and proved again. An update that is under way goes first."""
    return model if model.is_updating else step(model, Event.NEEDED)


def try_ended(model: ModelState, attempt: int, bytes_received: int) -> ModelState:
    """One try at an install is over. However it went, another must be able to begin."""
    if model.order.attempt == attempt:
        model = replace(model, bytes_received=model.bytes_received + bytes_received)
    return step(model, Event.NEEDED) if model.phase is Phase.PROVING else model


def compared(model: ModelState, agreement: Agreement | None) -> ModelState:
    """The server reads an agreement as that of two releases, so one of two artifacts is dropped."""
    if model.wants_better_artifact:
        return model
    return replace(model, agreement=agreement or model.agreement)


def shadowing(model: ModelState, new: Installed) -> ModelState:
    return step(replace(model, staged=new, interruptions=0), Event.SHADOWED)


def switched(
    model: ModelState, new: Installed, fallback_reason: str | None, threads: int | None = None
) -> ModelState:
    """`new` serves from now on. Another version goes on trial, and so does a better artifact."""
    old = model.current
    if old is None or old.version != new.version:
        unwanted = (*model.withdrawn, *model.taken_back)
        keep_old = old and not model.order.rollback and old.version not in unwanted
        earlier = (_safest(model), *model.earlier) if keep_old else model.earlier
        fallbacks = _worth_keeping([it for it in earlier if it.version != new.version], model)
        untried = not model.order.rollback or new.version not in model.proven
        model = replace(model, fallbacks=fallbacks, limits=model.order.limits, untried=untried)
        model = replace(model, choices=model.order.choices)
    elif model.wants_better_artifact and new != old:
        safest = old if _safest(model) == new else _safest(model)
        model = replace(model, fallbacks=(safest, *model.earlier), untried=True)
    model = replace(_now_serving(model, new, fallback_reason), staged=None, interruptions=0)
    return step(replace(model, proved_threads=threads), Event.PROVED)


def switched_back(model: ModelState, to: Installed) -> ModelState:
    """An ordered rollback to a release that is held, and so needs no proving."""
    return switched(step(model, Event.FETCHED), to, None)


def failed(model: ModelState, problem: Problem) -> ModelState:
    """An install, a repair, or a move to a better artifact is given up."""
    if model.wants_better_artifact:  # The release serves as before, so it has not failed.
        model = replace(model, wants_better_artifact=False, staged=None, faster=())
        return step(replace(model, fallback_reason=problem.message[:MAX_TEXT]), Event.FAILED)
    if not model.order_unmet:  # It was a repair.
        model = replace(model, repair_failure=problem)
    return step(replace(model, failure=model.failure or problem), Event.FAILED)


def committed(model: ModelState) -> ModelState:
    """`current` has passed its trial."""
    assert model.current
    kept = model.earlier[:1]
    proven = (model.current.version, *(it.version for it in kept if it.version in model.proven))
    if len(proven) == 1:  # An untried release is no safe place to fall back to.
        kept += tuple(it for it in model.earlier[1:] if it.version in model.proven)
        proven += tuple(it.version for it in kept[1:])
    return step(replace(model, untried=False, fallbacks=kept, proven=proven), Event.HEALTHY)


def rolled_back(model: ModelState, to: Installed, problem: Problem) -> ModelState:
    """The device itself has gone back to a fallback. An order for a third release goes ahead."""
    left = model.current
    older = model.fallbacks[model.fallbacks.index(to) + 1 :]
    if left and left.version == to.version:  # The release stays. Only one artifact has failed.
        reason = f"{left.target} failed its trial. {problem.message}"[:MAX_TEXT]
        model = replace(_now_serving(model, to, reason), fallbacks=older)
        model = replace(model, untried=to.version not in model.proven)
        return step(model, Event.NEEDED if model.order_unmet else Event.CANCELLED)
    model = replace(_now_serving(model, to, None), fallbacks=older, choices=())
    if model.order.version is None or (left and model.order.version == left.version):
        model = replace(model, failure=problem)
    # The limits were set for the release that is going, and could lock its fallback out.
    model = replace(model, limits=Limits(), untried=to.version not in model.proven)
    return step(model, Event.NEEDED if model.order_unmet else Event.CANCELLED)


def rollback_failed(model: ModelState, problem: Problem) -> ModelState:
    """`current` is at fault, and stays only because there is nothing to go back to."""
    ordered_it = model.current and model.order.version in (None, model.current.version)
    return replace(model, failure=model.failure or problem) if ordered_it else model


def threads_given_up(model: ModelState, manifest: str) -> ModelState:
    """The count that a timing chose for that artifact is too slow on this device."""
    return replace(model, threads={key: it for key, it in model.threads.items() if key != manifest})


def _now_serving(model: ModelState, new: Installed, fallback_reason: str | None) -> ModelState:
    model = replace(model, wants_better_artifact=False, repair_failure=None, faster=())
    return replace(model, current=new, fallback_reason=fallback_reason)


def _safest(model: ModelState) -> Installed:
    """`current`, or while that is on trial the artifact of its version that it replaced."""
    return [it for it in model.held if it.version == model.held[0].version][-1]


def _worth_keeping(earlier: Sequence[Installed], model: ModelState) -> tuple[Installed, ...]:
    """The latest, for a rollback; and the latest that passed a trial, or else the oldest."""
    safe = [it for it in earlier if it.version in model.proven][:1] or earlier[-1:]
    return tuple(dict.fromkeys([*earlier[:1], *safe]))
