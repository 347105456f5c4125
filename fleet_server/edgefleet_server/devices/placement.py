"""Which of a release's artifacts a device may and can run, and why not the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sqlmodel import col, select

from edgefleet_ota.assignment import Choice, Limits
from edgefleet_ota.formats import CODE, PLUGIN_FEATURES, SEALED, SOUND, TEXT, missing_features
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import MAX_TEXT
from edgefleet_ota.telemetry import percentile
from edgefleet_server.devices import timings
from edgefleet_server.devices.labels import in_words, is_allowed
from edgefleet_server.domain import fastest
from edgefleet_server.domain.fastest import Option
from edgefleet_server.domain.stats import Stats, merged
from edgefleet_server.fleet import Work
from edgefleet_server.registry import agents, restrictions
from edgefleet_server.registry.releases import artifacts_of
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Artifact
from edgefleet_server.store.tables.telemetry import Rollup
from edgefleet_targets.capabilities import lacks_int8, why_unsuitable
from edgefleet_targets.profiles import RESERVE

MAX_CHOICES = 6  # Keeps an assignment for many models within one packet.
POWER_LABEL = "power_budget"  # In watts.
RUNTIME_BYTES = 50 * 10**6
MEASUREMENTS_READ = 2000
MIN_REQUESTS = 20

Kind = tuple[object, ...]  # A target on one sort of hardware.


@dataclass(frozen=True)
class Placement:
    choices: tuple[Choice, ...]  # Best first.
    why_not: str
    suited: tuple[Artifact, ...] = ()  # By rank, with the reserve.


class Placer:
    """Chooses one release's artifacts for devices.

    What the release has done on the same hardware elsewhere counts as a measurement.
    """

    def __init__(
        self,
        work: Work,
        model: str,
        version: str,
        limits: Limits | None = None,
        *,
        reserve: bool = True,
    ) -> None:
        self._work, self._model, self._version = work, model, version
        self._limits = limits or Limits()
        self.artifacts = artifacts_of(work, model, version, reserve=reserve)
        if any(it.target == "cpu" for it in self.artifacts):  # That is the source too.
            self.artifacts = [it for it in self.artifacts if it.target != RESERVE]
        self._best: dict[tuple[object, ...], Option] = {}  # Thousands of devices are alike.
        self._restriction = restrictions.of(work, model)

    def _forbids(self, device: Device, despite_pin: bool) -> str | None:
        if not device.approved:
            return "It awaits approval."
        if self._model in device.pins and not despite_pin:
            return "It is pinned."
        if not is_allowed(device, self._restriction):
            return f"The model is only for {in_words(self._restriction)}, as set by an operator."
        return None

    def place(self, device: Device, *, despite_pin: bool = False) -> Placement:
        if forbidden := self._forbids(device, despite_pin):
            return Placement((), forbidden)
        suited, reasons = [], []
        for artifact in self.artifacts:
            if not (
                reason := _why_unfit(device, artifact) or self._why_past_limits(device, artifact)
            ):
                suited.append(artifact)
            elif artifact.target != RESERVE:
                reasons.append(f"{artifact.target} {reason}.")
        why_not = " ".join(["No artifact suits it:", *reasons])[:MAX_TEXT]
        if not suited or suited[0].target == RESERVE:
            return Placement((), why_not)
        suited = suited[:MAX_CHOICES]
        best = self._fastest(device, suited)
        choices = [
            Choice(it.target, it.manifest, best.threads if it.target == best.target else 0)
            for it in sorted(suited, key=lambda it: it.target != best.target)
            if it.target != RESERVE or best.target == RESERVE
        ]
        return Placement(tuple(choices), why_not, tuple(suited))

    def _fastest(self, device: Device, suited: Sequence[Artifact]) -> Option:
        """By this release's timings. Until it has some, the last winner is the first guess."""
        earlier, own = timings.for_device(self._work, device, self._model, self._version)
        best = first = Option(suited[0].target)
        if not (earlier.reports or own.reports):
            return first
        sizes, resources = {it.target: it.size for it in suited}, device.hello.resources
        guides = tuple((*map(id, it.reports), it.barred) for it in (earlier, own))
        if (key := (guides, *sizes, resources)) not in self._best:
            for reports, barred in (earlier, own):
                allowed = fastest.affordable(sizes, reports, resources, self._limits.memory_bytes)
                allowed = [it for it in allowed if it == first.target or it not in barred]
                guess = best if best.target in allowed else first
                best = fastest.choose(guess, allowed, reports)
            self._best[key] = best
        return self._best[key]

    def _why_past_limits(self, device: Device, artifact: Artifact) -> str | None:
        limits, kind = self._limits, _kind(device, artifact.target)
        if limits.latency_ms and (p95 := self._latency(device, kind)) and p95 > limits.latency_ms:
            return f"took {p95:.3g} ms on this hardware, and the limit is {limits.latency_ms:g} ms"
        if (
            limits.memory_bytes
            and (used := self._measured.get(kind, Stats()).memory_bytes) > limits.memory_bytes
        ):
            return f"used {used / 1e6:.0f} MB on this hardware, which is past the limit"
        if (budget := _power_budget(device)) and (watts := self._watts.get(kind, 0)) > budget:
            return f"drew {watts:.1f} W on this hardware, and its {POWER_LABEL} is {budget:g} W"
        return None

    def _latency(self, device: Device, kind: Kind) -> float | None:
        for it in device.benchmarks:
            if (it.model, it.version, it.target) == (self._model, self._version, kind[0]):
                return it.p95_ms
        stats = self._measured.get(kind, Stats())
        return percentile(stats.model_latency, 0.95) if stats.requests >= MIN_REQUESTS else None

    @cached_property
    def _rows(self) -> list[tuple[Rollup, Device]]:
        query = (
            select(Rollup, Device)
            .join(Device)
            .where(Rollup.model == self._model, Rollup.version == self._version)
        )
        return list(
            self._work.db.exec(query.order_by(col(Rollup.start).desc()).limit(MEASUREMENTS_READ))
        )

    @cached_property
    def _measured(self) -> dict[Kind, Stats]:
        parts = defaultdict(list)
        for row, device in self._rows:
            parts[_kind(device, row.target)].append(row.stats)
        return {kind: merged(stats) for kind, stats in parts.items()}

    @cached_property
    def _watts(self) -> dict[Kind, float]:
        """The median power of the boards that serve the release now."""
        readings = defaultdict(list)
        for device in {device.id: device for _, device in self._rows}.values():
            now = device.serving(self._model)
            if now and now.version == self._version and device.vitals and device.vitals.watts:
                readings[_kind(device, now.target)].append(device.vitals.watts)
        return {kind: sorted(watts)[len(watts) // 2] for kind, watts in readings.items()}


_EXTRAS = {  # By the features that are missing.
    TEXT: "extra `text`",
    SOUND: "extra `audio`, and an agent that takes sound",
    f"{SOUND}, {TEXT}": "extras `audio` and `text`",
}


def _why_unfit(device: Device, artifact: Artifact) -> str | None:
    found, profile = device.hello.capabilities, artifact.profile
    if missing := missing_features(artifact.requires, device.hello.features):
        if extra := _EXTRAS.get(missing):
            return f"needs Edgefleet's {extra}"
        if missing == CODE:
            return "has Python steps, which need allow_code = true in the device's own agent.toml"
        if missing == SEALED and device.hello.protection:
            return "must be sealed to a TPM, and the device cannot do that"
        if missing.startswith(PLUGIN_FEATURES):
            return f"needs the plugin with {missing}"
        by_hand = ", which must be installed by hand" * (artifact.name == AGENT)
        return f"needs a newer agent, with {missing}{by_hand}"
    if artifact.name == AGENT:
        return agents.why_unfit(device, artifact)
    if reason := why_unsuitable(profile, found):
        return reason
    # A processor without 8-bit arithmetic cannot run such a file; any can widen a 16-bit float.
    if artifact.precision in ("int8", "mixed") and lacks_int8(profile, found):
        offered = found.runtimes[profile.runtime].processors[profile.processor]
        return f"needs int8, and this {profile.processor} has only {', '.join(offered)}"
    decrypted = artifact.size * (SEALED in artifact.requires)  # A copy in memory, to load from.
    needed, memory = (
        max(artifact.size, profile.needs.memory_bytes) + decrypted + RUNTIME_BYTES,
        found.hardware.memory_bytes,
    )
    if 0 < memory < needed:
        return f"needs {needed / 1e6:.0f} MB of memory, and the device has {memory / 1e6:.0f} MB"
    return None


def _kind(device: Device, target: str) -> Kind:
    hardware = device.hello.capabilities.hardware
    return target, hardware.cpu_model, hardware.cores, *sorted(hardware.accelerators.items())


def _power_budget(device: Device) -> float | None:
    try:
        return float(device.labels[POWER_LABEL].lower().removesuffix("w").replace(",", "."))
    except (KeyError, ValueError):
        return None
