"""Finds and orders devices in SQL, so that a page of a large fleet reads only its own rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field
from sqlalchemy import case, false, true
from sqlmodel import col, func, or_, select
from sqlmodel.sql.expression import SelectOfScalar

from edgefleet_ota.formats import digest_of
from edgefleet_server.devices import labels
from edgefleet_server.devices.inventory import LABELS, by_labels
from edgefleet_server.devices.labels import MAX_TYPED, typed_pairs
from edgefleet_server.devices.version_index import Update
from edgefleet_server.fleet import Work
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import Device, DeviceVersion
from edgefleet_server.store.tables.registry import Release

Connection = Literal["", "online", "offline", "unapproved", "revoked"]
Sort = Literal["name", "connection", "update", "version", "seen"]


class Search(BaseModel):
    q: str = Field(default="", max_length=MAX_TYPED)  # Part of a name or label, or key=value pairs.
    connection: Connection = ""
    update: Update | Literal[""] = ""
    release: str = ""  # MODEL or MODEL:VERSION, running.
    target: str = ""
    group: str = ""
    sort: Sort = "name"
    reverse: bool = False

    @property
    def narrows(self) -> bool:
        return any(self.model_dump(exclude={"sort", "reverse"}).values())

    @property
    def is_by_labels(self) -> bool:
        """Whether the search asks only for labels, so that it can be saved as a group."""
        others = self.model_dump(exclude={"sort", "reverse", "group", "q"}).values()
        return not any(others) and ("=" in self.q or not self.q.strip())


def matching(work: Work, search: Search) -> Results[str]:
    """Finds the ids of the devices that match, in the order that the search asks for."""
    return Results(work.db, _query(work, search))


def fingerprint(work: Work, search: Search) -> str:
    """Returns a hash that changes whenever other devices match."""
    found = _query(work, search).order_by(None).subquery()
    ids = work.db.exec(select(func.aggregate_strings(found.c.id, " "))).one() or ""
    return digest_of(" ".join(sorted(ids.split())).encode())


def load(work: Work, ids: Sequence[str], *more: str) -> list[tuple[Any, list[DeviceVersion]]]:
    """Reads what a list shows of each device, without the wide columns."""
    names = ("id", "name", "labels", "pins", "approved", "revoked", "online_until", "last_seen")
    columns = [getattr(Device, name) for name in (*names, *more)]
    rows = {it.id: it for it in work.db.exec(select(*columns).where(col(Device.id).in_(ids)))}
    device_versions = defaultdict(list)
    query = (
        select(DeviceVersion)
        .where(col(DeviceVersion.device).in_(ids))
        .order_by(DeviceVersion.model)
    )
    for row in work.db.exec(query):
        device_versions[row.device].append(row)
    return [(rows[it], device_versions[it]) for it in ids]


def labels_for_a_group(work: Work, search: Search, shown: Sequence[Any]) -> str:
    """Suggests a group's labels: those searched for, or else those that the devices share."""
    pairs = dict(labels.find_group(work, search.group).select) if search.group else {}
    pairs |= typed_pairs(search.q) if "=" in search.q else {}
    if not pairs and shown:
        shared = set.intersection(*(set(it.labels.items()) for it in shown))
        pairs = {key: value for key, value in sorted(shared) if "=" not in value}
    return ", ".join(map("=".join, pairs.items()))


def connection_of(device: Any, now: float) -> Connection:
    if device.revoked:
        return "revoked"
    return "online" if now < device.online_until else "offline"


def _query(work: Work, search: Search) -> SelectOfScalar[str]:
    """Builds the query. A revoked device is found only by its name, or by asking for such."""
    query = select(Device.id)
    named: Any = false()
    if "=" in search.q:
        query = query.where(*by_labels(pairs := typed_pairs(search.q)))
        named = true() if "name" in pairs else named
    elif text := search.q.strip():
        named = or_(col(Device.name).icontains(text, autoescape=True), Device.id == text)
        # Punctuation alone would be found in the JSON of any labels.
        labelled = [LABELS.icontains(text, autoescape=True)] * any(map(str.isalnum, text))
        query = query.where(or_(named, *labelled))
    query = query.where(*_by_connection(search.connection, work.now, named))
    if search.group:
        query = query.where(*by_labels(labels.find_group(work, search.group).select))
    model, _, version = search.release.partition(":")
    state = search.update and search.update.value
    wanted = {"model": model, "version": version, "target": search.target, "state": state}
    if wanted := {name: value for name, value in wanted.items() if value}:
        query = query.where(col(Device.id).in_(select(DeviceVersion.device).filter_by(**wanted)))
    key = _order(search.sort, work.now)
    return query.order_by(key.desc() if search.reverse else key, Device.name, Device.id)


def _by_connection(connection: Connection, now: float, named: Any) -> list[Any]:
    if not connection:
        return [or_(col(Device.revoked).is_(None), named)]
    if connection == "revoked":
        return [col(Device.revoked).is_not(None)]
    further: dict[str, list[Any]] = {
        "online": [Device.online_until > now],
        "offline": [Device.online_until <= now],
        "unapproved": [~col(Device.approved)],
    }
    return [col(Device.revoked).is_(None), *further[connection]]


def _order(sort: Sort, now: float) -> Any:
    def least(value: Any) -> Any:
        return select(func.min(value)).where(DeviceVersion.device == Device.id).scalar_subquery()

    published = select(Release.published).filter_by(
        name=DeviceVersion.model, version=DeviceVersion.version
    )
    ranks = {state.value: rank for rank, state in enumerate(Update)}
    return {
        "name": col(Device.name),
        "connection": col(Device.online_until) > now,
        "update": func.coalesce(least(case(ranks, value=DeviceVersion.state)), len(ranks)),
        "version": func.coalesce(least(published.correlate(DeviceVersion).scalar_subquery()), 0),
        "seen": func.coalesce(Device.last_seen, 0),
    }[sort]
