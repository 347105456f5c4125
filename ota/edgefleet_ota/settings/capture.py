"""The settings under `[capture.MODEL]`: which inputs a device keeps, and when it may send them.

None of them lets an input leave. Only the device's own `share_inputs` does.
"""

from typing import Annotated

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_common.units import parse_bytes
from edgefleet_targets.tasks import Share

# An input that several rules want goes to the first of them.
FLAGGED, DISAGREE, UNCERTAIN, NOVEL, RANDOM = RULES = (
    "flagged", "disagree", "uncertain", "novel", "random",
)  # fmt: skip
# For a rule that is given no value. 0 has `uncertain` go by the model's own latest scores.
USUAL_VALUES = {RANDOM: 0.01, UNCERTAIN: 0.0}
MAX_LIMIT = 100_000
MAX_WINDOWS = 16

Limit = Annotated[int, msgspec.Meta(ge=1, le=MAX_LIMIT)]
Windows = Annotated[
    tuple[Annotated[str, msgspec.Meta(max_length=100)], ...], msgspec.Meta(max_length=MAX_WINDOWS)
]


class Rule(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    # From a factory, so that it is always written: a rule with no key would vanish.
    enabled: bool = msgspec.field(default_factory=lambda: True)
    # For `random`, the share of inputs. For `uncertain`, the score under which an answer is taken.
    value: Share | None = None
    limit: Limit | None = None  # Samples, within the capture's own limit.
    disk: str | float = "200M"
    daily: str | float = "50M"  # Sent to the server.

    @property
    def disk_bytes(self) -> int:
        return parse_bytes(str(self.disk))

    @property
    def daily_bytes(self) -> int:
        return parse_bytes(str(self.daily))


class Capture(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    rules: dict[str, Rule] = {}
    limit: Limit = 500  # Samples on this device, by all rules together.
    run: Annotated[str, msgspec.Meta(max_length=64)] = ""  # When it changes, limits count afresh.
    stopped: bool = False  # It keeps no more, but still sends those that it has.
    when_metered: bool = False  # Whether to send over a metered link.
    windows: Windows = ()  # When to send, by the server's clock. With none, at any time.
    timezone: Annotated[str, msgspec.Meta(max_length=64)] = "UTC"  # A device's label wins.

    @property
    def active_rules(self) -> dict[str, Rule]:
        given = {} if self.stopped else self.rules
        return {name: given[name] for name in RULES if name in given and given[name].enabled}

    def check(self) -> None:
        for name, rule in self.rules.items():
            if name not in RULES:
                raise InputError(f"There is no rule {name[:64]!r}. {suggestion(name, RULES)}")
            if rule.value is not None and name not in (RANDOM, UNCERTAIN):
                raise InputError(f"The rule {name} takes no value.")
            if not all(10**4 <= it <= 10**11 for it in (rule.disk_bytes, rule.daily_bytes)):
                raise InputError(
                    f"disk and daily of the rule {name} are from 10k to 100G. "
                    "Give a unit, as in 50M."
                )
