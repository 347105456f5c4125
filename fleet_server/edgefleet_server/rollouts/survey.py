"""Finds the devices that a release would go to, and what it would replace there. It only reads."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from edgefleet_ota.comparison import ChangesError, Comparison, refusal
from edgefleet_ota.formats import COMPARE, digest_of
from edgefleet_server.devices import inventory
from edgefleet_server.devices.labels import site_of
from edgefleet_server.devices.placement import Placer
from edgefleet_server.domain.plan import Plan
from edgefleet_server.domain.site_tests import Hold, hold_on, holds_from
from edgefleet_server.domain.states import OPEN
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.registry.releases import artifacts_of, check_installable, scene_notices
from edgefleet_server.rollouts import audience, replacing, site_evidence, waves, windows
from edgefleet_server.rollouts.history import situation_of
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.samples import search
from edgefleet_server.samples.search import SampleFilter
from edgefleet_server.store.bulk import slices


class SurveyedDevice(NamedTuple):
    device: str
    name: str
    target: str | None  # None if it would get nothing.
    why_not: str
    online: bool
    compares: bool
    serving: str | None  # The hash of a manifest.
    has_it: bool
    disk_free_bytes: int | None
    site: str
    version: str | None  # That it serves.
    is_held: bool = False


@dataclass(frozen=True)
class Survey:
    model: str
    version: str
    plan: Plan
    devices: Sequence[SurveyedDevice]  # In the order of their names.
    comparisons: tuple[Comparison, ...]
    notices: list[str]
    held: Mapping[str, Hold]  # By site.

    @cached_property
    def wave_of(self) -> dict[str, int]:
        """The wave of each device that has an artifact."""
        candidates = [
            waves.Candidate(it.device, it.target, it.online, it.compares)
            for it in self.devices
            if it.target
        ]
        return waves.divide(candidates, self.plan.waves, f"{self.model}:{self.version}")

    @property
    def fingerprint(self) -> str:
        """A hash that changes when other devices, or other artifacts, would be chosen."""
        recipients = sorted(f"{it.device}/{it.target}" for it in self.devices if it.target)
        digest = digest_of(" ".join([self.model, self.version, *recipients]).encode())
        return f"{len(recipients)}-{digest[:24]}"

    @property
    def refusal(self) -> str | None:
        """Why the release may not go out, unless its changes are accepted."""
        if self.plan.accept_changes:
            return None
        held = next((it.why_not for it in self.devices if it.is_held), None)
        everywhere = held and not any(it.target for it in self.devices)
        said = f"{self.model}:{self.version} is worse at every selected site. {held}"
        why = refusal(self.model, self.comparisons, accept_size=self.plan.accept_size)
        return why or (said if everywhere else None)

    def require_acceptable(self) -> None:
        if why := self.refusal:
            raise ChangesError(why)
        if not any(it.target for it in self.devices):
            why = f"For {self.devices[0].name}: {self.devices[0].why_not}"
            raise ConflictError(f"No selected device can take {self.model}:{self.version}. {why}")


def check_plan(plan: Plan) -> None:
    waves.wave_ends(plan.waves, 0)
    windows.zone(plan.timezone)
    for window in plan.windows:
        windows.parse_window(window)


def survey(work: Work, model: str, version: str, plan: Plan, *, is_gated: bool = True) -> Survey:
    """A bundle or a pin is not `is_gated`: no other device's refusal can stop it later."""
    check_plan(plan)
    check_installable(work, model, version)
    placer, devices = Placer(work, model, version, plan.limits), []
    replaced, exported = Counter[str](), replacing.last_exported(work, model, version)
    duplicates = Counter[int]()
    for situation in _situations(work, model, audience.selected(work, plan)):
        devices.append(surveyed := _survey_device(situation, placer, version))
        if surveyed.target:
            replaced.update(filter(None, [_replaced(situation, exported)]))
            duplicates.update(_open_rollouts_of(situation, version))
    found = replacing.compare_with(work, model, version, replaced)
    held = {} if plan.accept_changes else holds_from(found)
    if not plan.accept_changes and plan.gates.accuracy is not None:
        held = site_evidence.holds_of(work, model, version, anew=is_gated) | held
    devices = [_unless_held(it, hold_on(held, it.site, it.name), version) for it in devices]
    notices = [*_notices(devices, duplicates), *_unused_samples(work, model, found, plan)]
    notices += scene_notices(artifacts_of(work, model, version))
    return Survey(model, version, plan, devices, found, notices, held)


def replaced_versions(work: Work, model: str, version: str, plan: Plan) -> list[str]:
    """Returns the versions that a release would be compared with. It need not be published."""
    exported = replacing.last_exported(work, model, version)
    ids = inventory.select_ids(work, plan.select, plan.group)
    free = (it for it in _situations(work, model, ids) if not it.is_pinned)
    counts = Counter(filter(None, (_replaced(it, exported) for it in free)))
    return replacing.commonest(work, model, version, counts)


def _situations(work: Work, model: str, ids: Sequence[str]) -> Iterator[Situation]:
    for some in slices(ids):
        yield from (situation_of(work, it, model) for it in inventory.load(work, some))
        work.rows.forget(some)


def _survey_device(situation: Situation, placer: Placer, version: str) -> SurveyedDevice:
    device, placement = situation.device, placer.place(situation.device)
    now = device.serving(situation.history.model)
    return SurveyedDevice(
        device=device.id,
        name=device.name,
        target=placement.choices[0].target if placement.choices else None,
        why_not="" if placement.choices else placement.why_not,
        online=situation.online,
        compares=COMPARE in device.hello.features and now is not None,
        serving=now.manifest if now else None,
        has_it=situation.serving == version and not situation.is_taken_back(version),
        disk_free_bytes=device.vitals.disk_free_bytes if device.vitals else None,
        site=site_of(device),
        version=situation.serving,
    )


def _unless_held(device: SurveyedDevice, hold: Hold | None, version: str) -> SurveyedDevice:
    if device.target and hold and hold.stops(device.version, version):
        return device._replace(target=None, why_not=hold.reason, is_held=True)
    return device


def _replaced(situation: Situation, exported: str | None) -> str | None:
    status = situation.device.status
    if situation.serving is None:
        return None if status and status.connection != "file" else exported
    return replacing.predecessor(situation)


def _open_rollouts_of(situation: Situation, version: str) -> Iterator[int]:
    for rollout in map(situation.history.rollouts.__getitem__, situation.members):
        if rollout.version == version and rollout.state in OPEN and not rollout.reverting:
            yield rollout.id


def _unused_samples(work: Work, model: str, found: Sequence[Comparison], plan: Plan) -> list[str]:
    lacking = [it for it in found if it.field_digest is None and not plan.accept_changes]
    held_out = (SampleFilter(state="labelled", split=it) for it in ("validation", "test"))
    if not (lacking and (count := sum(search.count(work, model, it) for it in held_out))):
        return []
    return [
        f"It was not compared at each site, though {count:,} labelled samples could show where it "
        f"is worse. With the permission for samples, run `edgefleet release compare "
        f"{model}:{lacking[0].old} {model}:{lacking[0].new}`."
    ]


def _notices(devices: Sequence[SurveyedDevice], duplicates: Counter[int]) -> list[str]:
    recipients = [it for it in devices if it.target]
    notices = [
        f"Rollout {rollout} is already taking this release to {count:,} of these devices. "
        "A new one would take them over, and begin at its own first wave."
        for rollout, count in sorted(duplicates.items())
    ]
    if recipients and all(it.has_it for it in recipients):
        notices.append("Every device that can take this release already serves it.")
    return notices
