"""Keeps devices' timings of releases, by the kind of hardware that each speaks for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlmodel import col, select

from edgefleet_ota.formats import digest_of
from edgefleet_ota.messages import Hello
from edgefleet_ota.timing import Timing
from edgefleet_server.domain import fastest
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device, DeviceTiming, Intent
from edgefleet_server.store.tables.registry import Artifact, Release

AWAITED_SECONDS = 3600  # Another device is then asked. A late answer still counts.
EARLIER_VERSIONS = 4


class Guide(NamedTuple):
    """What one kind of hardware has shown of one release."""

    reports: Sequence[Timing] = ()
    barred: frozenset[str] = frozenset()


def kind_of(hello: Hello) -> str:
    """A hash of all that decides how fast a device runs an artifact. Its memory does not."""
    found = hello.capabilities
    hardware = msgspec.structs.replace(found.hardware, memory_bytes=0)
    runtimes = {
        name: (it.version, it.processors) for name, it in found.runtimes.items() if it.version
    }
    facts = (hardware, runtimes, found.stand_in, fixed_threads(hello))
    return digest_of(msgspec.json.encode(facts, order="deterministic"))[:16]


def fixed_threads(hello: Hello) -> int:
    return hello.resources.threads if hello.resources else 0


def in_words(hello: Hello) -> str:
    hardware, threads = hello.capabilities.hardware, fixed_threads(hello)
    runtimes = hello.capabilities.runtimes.items()
    words = [
        hardware.cpu_model or hardware.architecture,
        f"{hardware.cores} core{'s' * (hardware.cores != 1)}",
        *hardware.accelerators,
        *(f"{name} {it.version}" for name, it in runtimes if it.version),
        *[f"threads = {threads}"] * bool(threads),
    ]
    return "".join(filter(str.isprintable, ", ".join(words)))[:300]


def of_kind(work: Work, model: str, kind: str, version: str) -> list[DeviceTiming]:
    """The list is the transaction's own, so a new row must be added to it."""
    return by_kind(work, model, version).setdefault(kind, [])


def by_kind(work: Work, model: str, version: str) -> dict[str, list[DeviceTiming]]:
    """A release's timings, the oldest first. A revoked device's word no longer counts."""
    if (key := (DeviceTiming, model, version)) not in work.remembered:
        query = select(DeviceTiming).filter_by(model=model, version=version).join(Device)
        query = query.where(col(Device.revoked).is_(None))
        work.remembered[key] = {}
        for row in work.db.exec(query.order_by(col(DeviceTiming.asked), DeviceTiming.device)):
            work.remembered[key].setdefault(row.kind, []).append(row)
    found: dict[str, list[DeviceTiming]] = work.remembered[key]
    return found


def reports_in(rows: Sequence[DeviceTiming]) -> list[Timing]:
    """The first reports that have figures."""
    return [it.found for it in rows if it.found and it.found.figures][: fastest.MOST_REPORTS]


def barred_in(rows: Sequence[DeviceTiming]) -> frozenset[str]:
    """The winners that two devices have refused, or one of those that timed them."""
    counts = Counter(target for it in rows for target in it.refused)
    by_a_timer = (target for it in rows if it.found for target in it.refused)
    return frozenset((*by_a_timer, *(it for it, count in counts.items() if count >= 2)))


def for_device(work: Work, device: Device, model: str, version: str) -> tuple[Guide, Guide]:
    """What guides a device: of the last timed release before this, and of this."""
    own, *before = (by_kind(work, model, it) for it in _lineage(work, model, version))
    if not (own or any(before)):
        return Guide(), Guide()
    kind = kind_of(device.hello)
    earlier = (_guide(it.get(kind, ()), device) for it in before)
    return next((it for it in earlier if it.reports), Guide()), _guide(own.get(kind, ()), device)


def timed_targets(work: Work, model: str, version: str) -> frozenset[str]:
    """The targets that a timing may have chosen for a release."""
    kinds = (by_kind(work, model, it).values() for it in _lineage(work, model, version))
    reports = (report for kind in kinds for rows in kind for report in reports_in(rows))
    timed = ({it.target for it in report.figures} for report in reports)
    return frozenset(target for it in timed if len(it) > 1 for target in it)


def take(work: Work, device: str, report: Timing) -> None:
    """Stores a report, if it is the first answer to a request that this device was sent."""
    query = select(DeviceTiming).filter_by(model=report.model, version=report.version)
    row = work.db.exec(query.filter_by(device=device, number=report.number)).first()
    if row is None or row.found or not row.number:
        return
    hello = work.db.exec(select(col(Device.hello)).filter_by(id=device)).one()
    built = select(Artifact.target).filter_by(name=report.model, version=report.version)
    targets, cores = set(work.db.exec(built)), hello.capabilities.hardware.cores
    is_same_kind = kind_of(hello) == row.kind  # Or its figures are of other hardware.
    possible = (it for it in report.figures if it.target in targets and it.threads <= cores)
    figures = tuple(possible) if is_same_kind else ()
    row.found, row.is_open = msgspec.structs.replace(report, figures=figures), True


def newly_ended(work: Work) -> list[DeviceTiming]:
    """The open requests that were answered, are overdue, or no longer stand."""
    is_own = (col(Intent.device) == DeviceTiming.device) & (col(Intent.model) == DeviceTiming.model)
    query = select(DeviceTiming, col(Intent.timing)).filter_by(is_open=True)
    overdue = work.time.ago(AWAITED_SECONDS)
    return [
        row
        for row, standing in work.db.exec(query.outerjoin(Intent, is_own))
        if row.found or row.asked < overdue or not standing or standing.number != row.number
    ]


def _guide(rows: Sequence[DeviceTiming], device: Device) -> Guide:
    reports = reports_in(rows)
    is_own = any(it.device == device.id and it.found in reports for it in rows)
    return Guide(reports if is_own else fastest.trusted(reports), barred_in(rows))


def _lineage(work: Work, model: str, version: str) -> list[str]:
    """A version, and then the last few before it that were timed anywhere."""
    if (key := (_lineage, model, version)) not in work.remembered:
        published = select(Release.published).filter_by(name=model, version=version)
        was_timed = select(DeviceTiming.version).filter_by(model=model)
        query = select(Release.version).filter_by(name=model)
        query = query.where(col(Release.version).in_(was_timed))
        query = query.where(col(Release.published) < published.correlate(None).scalar_subquery())
        query = query.order_by(col(Release.published).desc()).limit(EARLIER_VERSIONS)
        work.remembered[key] = [version, *work.db.exec(query)]
    found: list[str] = work.remembered[key]
    return found
