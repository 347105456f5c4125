"""The conversation that keeps a device and the server in step.

On every connection, change and heartbeat a device says what it has (Status), and the server
answers with what it should have (Desired). Either may be lost, repeated or late.
"""

from typing import Annotated

import msgspec

from edgefleet_ota.assignment import Serial
from edgefleet_ota.formats import FORMAT, MAX_WORD, Count, Digest, Name, digest_of
from edgefleet_ota.settings.keys import Flat
from edgefleet_ota.trust.envelope import Envelope
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.pipeline_spec import Execution

# Together these keep a status within one packet.
MAX_TEXT = 600
MAX_MODELS = 16

Word = Annotated[str, msgspec.Meta(max_length=MAX_WORD)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
LabelKey = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._/-]{0,62}\Z")]
Printable = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,128}\Z")]
Labels = Annotated[dict[LabelKey, Printable], msgspec.Meta(max_length=32)]
LABELS_RULE = (
    "A label's key has letters, digits and . _ / -, and its value 1 to 128 printable characters. "
    "A device has at most 32."
)


class Problem(msgspec.Struct, frozen=True):
    code: Word
    message: Text

    @classmethod
    def of(cls, error: Exception) -> "Problem":
        code = getattr(error, "code", "disk" if isinstance(error, OSError) else "failed")
        return cls(code, str(error)[:MAX_TEXT])


class CheckResult(msgspec.Struct, frozen=True):
    """One of the doctor's checks. A failure's detail names the mend."""

    name: Annotated[str, msgspec.Meta(max_length=2 * MAX_WORD)]
    ok: bool
    detail: Text


class LocalSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a device's own file, variables and flags say, with no password."""

    values: Flat = {}
    hold: tuple[str, ...] = ()  # The keys that the server cannot change.
    share_inputs: bool = False
    sharing_limits: tuple[Word, ...] = ()  # "regions" and "blur": what it hides before it shares.


class Resources(msgspec.Struct, frozen=True):
    """What a device can spend on speed, by the settings in force."""

    memory_bytes: Count  # For all its workers.
    metered: bool = False
    threads: Count = 0  # 0 leaves them to a timing.


class Protection(msgspec.Struct, frozen=True):
    """What of a device's disk is sealed to its TPM, or why nothing is."""

    state: Word  # "sealed" or "unprotected". Without its key, "locked" for now or "lost".
    ok: bool  # Nothing needs mending. A device with no TPM is unprotected, and ok.
    detail: Text


class Hello(msgspec.Struct, frozen=True):
    """The facts about a device that rarely change. It sends them only when the server asks."""

    name: Name
    labels: Labels
    agent_version: Word
    features: tuple[Word, ...]
    capabilities: Capabilities
    certificate: str = ""  # A server restored from before the enrolment needs it.
    platform: Word | None = None  # Of the agent releases that it can take, if any.
    checks: Annotated[tuple[CheckResult, ...], msgspec.Meta(max_length=32)] = ()
    settings: LocalSettings = LocalSettings()
    resources: Resources | None = None  # None from an agent that times nothing.
    protection: Protection | None = None  # None from an agent that seals nothing.

    @property
    def digest(self) -> str:
        return digest_of(msgspec.json.encode(self, order="deterministic"))[:16]


class Installed(msgspec.Struct, frozen=True):
    version: Name
    target: Word
    manifest: Digest


class SiteScore(msgspec.Struct, frozen=True):
    """How right two releases were on a device's own labelled samples. Each is right from 0 to 1."""

    old_version: Name
    samples: Count
    old_right: float  # Sums over the samples.
    new_right: float
    squares: float  # Of the differences, for the interval of their mean.
    better: Count  # The samples on which the new release was more right,
    worse: Count  # and less.


class Agreement(msgspec.Struct, frozen=True):
    """How a shadow compares with the release that answers."""

    compared: Count
    needed: Count
    mean: float
    settled_by_labels: bool = False  # Those that the application posted.
    on_site: SiteScore | None = None


class ModelStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    phase: Word
    serving: Installed | None = None
    execution: Execution | None = None
    fallback: Text | None = None  # Why it is not on its first choice of artifact or processor.
    previous: Name | None = None  # The version that a rollback would restore.
    held: Annotated[tuple[Name, ...], msgspec.Meta(max_length=8)] = ()  # All that it could restore.
    attempt: Count = 0  # Of the order in force, to which the rest refers.
    wanted: Name | None = None
    bytes_received: Count = 0
    delay: Problem | None = None  # Why the install waits. It will be tried again.
    failure: Problem | None = None  # Why the order was given up.
    agreement: Agreement | None = None


class RefusedPart(msgspec.Struct, frozen=True):
    """A part of its settings that a device could not take, or went back from."""

    reason: Text
    kept: Flat = {}  # What is in force instead, with no password.


class SettingsStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    serial: Serial = (0, 0)
    on_trial: tuple[str, ...] = ()  # This and the next are by part.
    refused: dict[str, RefusedPart] = {}


class CommandStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    number: Count  # Of the last that this run of the agent has finished.
    problem: Problem | None = None


class CaptureStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    """One model's samples on a device."""

    taken: Annotated[dict[Word, Count], msgspec.Meta(max_length=16)] = {}  # In this run, by rule.
    kept: Count = 0
    labelled: Count = 0
    waiting: Count = 0  # To be sent.
    bytes: Count = 0
    problem: Annotated[str, msgspec.Meta(max_length=200)] | None = (
        None  # Why it keeps or sends none.
    )


class Status(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    instance: Word  # New each time the agent starts.
    connection: Word  # New each time it connects.
    counter: Count  # Rises within an instance, so that a late message can be dropped.
    heartbeat_seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)]
    serial: Serial
    root: tuple[Count, Word]  # The version and fingerprint of the root that it trusts.
    hello_digest: Word
    hello: Hello | None = None
    models: Annotated[dict[Name, ModelStatus], msgspec.Meta(max_length=MAX_MODELS)]
    refusal: Problem | None = None  # Why the last assignment was not taken.
    settings: SettingsStatus | None = None  # None from an agent that takes none.
    command: CommandStatus | None = None
    retired: bool = False  # It has deleted all that it was told to.
    capture: Annotated[dict[Name, CaptureStatus], msgspec.Meta(max_length=MAX_MODELS)] = {}


class Goodbye(msgspec.Struct, frozen=True):
    """Sent on a clean stop, and by the broker when a connection dies."""

    connection: Word
    format: int = FORMAT
    cause: Word | None = None  # "stopped", "lost" or "reconnecting". An agent of 0.1.0 gives none.


class Desired(msgspec.Struct, frozen=True, kw_only=True):
    """The server's answer to a status.

    Only the envelopes are signed. The rest are hints that a device checks or can survive.
    """

    format: int = FORMAT
    root_version: Count
    assignment: Envelope | None = None  # Left out when the device already has it.
    settings: Envelope | None = None  # Likewise.
    command: Envelope | None = None  # The oldest that waits.
    send_hello: bool = False
    renew_certificate: bool = False
    stand_down: Word | None = None  # An instance that is a clone, and should leave for a while.
