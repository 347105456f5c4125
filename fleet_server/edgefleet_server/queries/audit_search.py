"""Finds audit entries, and reads them with the devices, rollouts and alerts that they name."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from pydantic import BaseModel
from sqlalchemy import String, cast, exists
from sqlmodel import col, func, or_, select
from sqlmodel.sql.expression import SelectOfScalar

from edgefleet_common.units import as_cell
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.queries.audit_sentences import Known, Part, describe
from edgefleet_server.store.bulk import AT_ONCE
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.access import AuditedDevice, AuditEntry
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Rollout

MAX_SEARCH = 200
_BY_ROLLOUT_ID = ("start_rollout", "steer_rollout")


class AuditView(BaseModel):
    id: int
    at: float
    who: str
    action: str
    subject: str  # As it was stored.
    sentence: str
    parts: list[Part]  # The same sentence, with the dashboard's page for each thing that it names.


@dataclass(frozen=True)
class AuditFilter:
    who: str | None = None
    action: str | None = None
    search: str | None = None  # Part of a release, a device's present or former name, or a subject.
    since: float | None = None
    until: float | None = None  # Up to, but not at.
    part_of_who: bool = False


def matching(work: Work, wanted: AuditFilter) -> Results[AuditEntry]:
    """Finds the entries that pass the filter, newest first."""
    return Results(work.db, _query(wanted))


def recorded_actions(work: Work) -> Sequence[str]:
    return work.db.exec(select(AuditEntry.action).distinct().order_by(AuditEntry.action)).all()


def publisher_of(work: Work, name: str, version: str) -> str | None:
    query = select(AuditEntry.who).filter_by(action="publish_release", subject=f"{name}:{version}")
    return work.db.exec(query.order_by(col(AuditEntry.id))).first()


def views(work: Work, entries: Sequence[AuditEntry]) -> list[AuditView]:
    devices: dict[int, dict[str, str]] = defaultdict(dict)
    links = select(AuditedDevice.entry, Device.id, Device.name).where(
        Device.id == AuditedDevice.device, col(AuditedDevice.entry).in_([it.id for it in entries])
    )
    for entry, device, name in work.db.exec(links):
        devices[entry][device] = name

    def release_of(rollout: int) -> tuple[str, str] | None:
        found = work.look_up(Rollout, rollout)
        return (found.model, found.version) if found else None

    def alert_of(number: int) -> tuple[str, dict[str, str]] | None:
        alert = work.look_up(Alert, number)
        named = select(Device.id, Device.name).where(Device.id == (alert and alert.device))
        return (alert.message, dict(work.db.exec(named).all())) if alert else None

    found = []
    for it in entries:
        parts = describe(it.who, it.action, it.subject, Known(devices[it.id], release_of, alert_of))
        sentence = "".join(part.text for part in parts)
        found.append(AuditView(**it.model_dump(), sentence=sentence, parts=parts))
    return found


def as_csv(fleet: Fleet, wanted: AuditFilter) -> Iterator[bytes]:
    """Yields the entries as CSV in pieces, so that a long log takes little memory.

    Times are UTC.
    """
    yield _lines([("id", "time", "who", "action", "sentence", "subject")]).encode("utf-8-sig")
    query = rest = _query(wanted).limit(AT_ONCE)
    while True:
        with fleet.read() as work:
            some = views(work, work.db.exec(rest).all())
        if not some:
            return
        rows = [(it.id, _utc(it.at), it.who, it.action, it.sentence, it.subject) for it in some]
        yield _lines(rows).encode(errors="replace")
        rest = query.where(AuditEntry.id < some[-1].id)


def _query(wanted: AuditFilter) -> SelectOfScalar[AuditEntry]:
    query = select(AuditEntry).order_by(col(AuditEntry.id).desc())
    if who := (wanted.who or "").strip():
        exact = not wanted.part_of_who
        query = query.where(AuditEntry.who == who if exact else _has(AuditEntry.who, who))
    if wanted.action:
        query = query.where(AuditEntry.action == wanted.action)
    if wanted.since is not None:
        query = query.where(AuditEntry.at >= wanted.since)
    if wanted.until is not None:
        query = query.where(AuditEntry.at < wanted.until)
    text = (wanted.search or "").strip()
    return query.where(_mentions(text)) if text else query


def _mentions(text: str) -> Any:
    """Matches the entries that mention some text.

    A subject may give a release as `NAME VERSION`, or only a rollout's or an alert's number.
    """
    subject, action = col(AuditEntry.subject), col(AuditEntry.action)
    devices = select(Device.id).where(or_(_has(Device.name, text), Device.id == text))
    linked = select(AuditedDevice.entry).where(col(AuditedDevice.device).in_(devices))
    of_the_release = _has(col(Rollout.model) + ":" + col(Rollout.version), text)
    numbered = subject.startswith(cast(col(Rollout.id), String) + " ")
    alerts = select(cast(col(Alert.id), String)).where(
        or_(col(Alert.device).in_(devices), _has(Alert.message, text))
    )
    return or_(
        _has(subject, text),
        _has(func.replace(subject, " ", ":"), text),
        col(AuditEntry.id).in_(linked),
        action.in_(_BY_ROLLOUT_ID) & exists().where(of_the_release, numbered),
        (action == "acknowledge_alert") & subject.in_(alerts),
        (action == "enrol") & _has(func.substr(AuditEntry.who, len("device:") + 1), text),
    )


def _has(column: Any, text: str) -> Any:
    return column.icontains(text[:MAX_SEARCH], autoescape=True)


def _lines(rows: Sequence[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def _utc(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="seconds")
