"""What an operator asks of a rollout, and the form of a gate's answer."""

from typing import Literal, get_args

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.units import FACTOR_GATES
from edgefleet_ota.assignment import Limits, Shadowing
from edgefleet_ota.messages import Agreement, Problem

MIN_SHADOWED, MAX_SHADOWED = 20, 1000

Outcome = Literal["pass", "not judged", "held", "wait", "fail"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)  # From best to worst.


class Thresholds(msgspec.Struct, frozen=True, kw_only=True):
    """Each gate's threshold, or None to turn it off. docs/rollouts.md says what each means."""

    installs: float | None = 0.02
    silence: float | None = 0.02
    errors: float | None = 0.03
    latency: float | None = 1.4
    memory: float | None = 2.0
    predictions: float | None = 0.3
    confidence: float | None = 0.2
    detections: float | None = 2.0
    counts: float | None = 1.5
    endings: float | None = 0.2
    accuracy: float | None = 0.02

    def in_words(self) -> dict[str, str]:
        return {
            gate: "off" if it is None else f"{it:g}" if gate in FACTOR_GATES else f"{100 * it:g}%"
            for gate, it in msgspec.structs.asdict(self).items()
        }


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    select: dict[str, str] = {}
    group: str | None = None
    waves: tuple[str, ...] = ("1", "25%", "100%")
    soak_seconds: float = 600
    min_samples: int = 200
    min_labels: int = 0
    min_agreement: float | None = None
    accept_changes: bool = False
    accept_size: bool = False
    gates: Thresholds = Thresholds()
    approve: bool = False
    roll_back: bool = True
    max_downloads: int | None = None
    windows: tuple[str, ...] = ()
    timezone: str = "UTC"
    limits: Limits = Limits()

    @property
    def watches_traffic(self) -> bool:
        """Whether waves are judged by traffic, and not only by the devices' own checks."""
        return bool(self.soak_seconds or self.min_samples or self.min_labels)

    @property
    def waves_in_words(self) -> str:
        rest = self.waves[-1].replace(" ", "") != "100%"
        return ", then ".join([*self.waves, *["the rest"] * rest])

    @property
    def is_paced(self) -> bool:
        return bool(self.windows or self.max_downloads)

    @property
    def shadow(self) -> Shadowing | None:
        if self.min_agreement is None:
            return None
        return Shadowing(self.min_agreement, min(self.min_samples or MIN_SHADOWED, MAX_SHADOWED))

    @property
    def device_limits(self) -> Limits:
        return msgspec.structs.replace(self.limits, may_refuse=self.accept_changes)

    def for_the_agent(self) -> "Plan":
        """Adapts the plan to a release of the agent, which has no requests to wait for."""
        ours = Limits(
            load_seconds=self.limits.load_seconds, reconnect_seconds=self.limits.reconnect_seconds
        )
        if self.shadow or self.min_labels or self.limits != ours:
            raise InputError(
                "Shadowing, labels, a trial's length and limits on requests or memory are for "
                "models. Leave them out of a rollout of the agent."
            )
        return msgspec.structs.replace(self, min_samples=0)


class Compared(msgspec.Struct, frozen=True):
    """The progress of one device's comparison of the new release with its old one."""

    agreement: Agreement
    refused: bool = False  # For its answers,
    by_samples: bool = False  # and because of its own labelled samples.

    @classmethod
    def of(cls, agreement: Agreement, failure: Problem | None) -> "Compared":
        code, score = failure and failure.code, agreement.on_site
        by_samples = code == "worse" and score is not None and score.new_right < score.old_right
        return cls(agreement, code in ("disagrees", "worse"), by_samples)

    @property
    def is_vouched(self) -> bool:
        """Whether its own labelled samples stood in for live inputs."""
        return self.agreement.settled_by_labels and self.agreement.on_site is not None

    @property
    def is_enough(self) -> bool:
        """Whether it has seen all the inputs that it waited for, or enough without waiting."""
        return self.is_vouched or self.agreement.compared >= (self.agreement.needed or MIN_SHADOWED)


class Finding(msgspec.Struct, frozen=True):
    """One gate's answer for one target."""

    gate: str
    target: str
    outcome: Outcome
    sentence: str
    value: float | None = None
    limit: float | None = None
    samples: int = 0
