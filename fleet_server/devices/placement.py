"""Which of a release's artifacts a device can run. No I/O."""

from collections.abc import Sequence

from device_targets.capabilities import why_unsuitable
from fleet_server.store.tables import Artifact, Device
from ota.assignment import Choice
from ota.formats import missing_features
from ota.messages import MAX_TEXT

MAX_CHOICES = 6  # Keeps an assignment for many models within one packet.


def choices_for(device: Device, artifacts: Sequence[Artifact]) -> tuple[tuple[Choice, ...], str]:
    """Those that suit it, best first, and why the others do not."""
    choices, reasons = [], []
    for artifact in artifacts:
        if reason := _why_not(device, artifact):
            reasons.append(f"{artifact.target} {reason}.")
        else:
            choices.append(Choice(artifact.target, artifact.manifest))
    return tuple(choices[:MAX_CHOICES]), " ".join(reasons)[:MAX_TEXT]


def _why_not(device: Device, artifact: Artifact) -> str | None:
    if missing := missing_features(artifact.requires, device.hello.features):
        return f"needs a newer agent, with {missing}"
    return why_unsuitable(artifact.profile, device.hello.capabilities)
