"""Devices' settings as the API and the pages show them. None of it holds a password."""

from collections.abc import Iterator

from pydantic import BaseModel
from sqlmodel import col, select

from edgefleet_ota.settings.keys import Value, is_under, key_of, part_of, path_of
from edgefleet_ota.settings.values import Values
from edgefleet_server.device_settings import documents, edits, waves
from edgefleet_server.device_settings.documents import Progress
from edgefleet_server.devices import inventory
from edgefleet_server.domain.layers import Difference, Origin, Scope, shown_as_typed
from edgefleet_server.fleet import Work
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.remote import SettingsChange, SettingsOfDevice

MAX_TROUBLED = 20
_UNKNOWN = (
    "It has settings that this server does not know, as after a restore. They stay until the next "
    "change, or `edgefleet settings retry`."
)
_DEFAULTS: dict[str, Value] = {"heartbeat": "30s"} | {
    key: getattr(Values(), key) for key in ("bandwidth", "log_level", "metered", "threads")
}


class DifferenceView(BaseModel):
    key: str
    old: Value | None
    new: Value | None


class ChangeView(BaseModel):
    id: int
    scope: str
    who: str
    created: float
    state: str  # queued, running, completed or rolled-back.
    reason: str
    settled: bool  # No device that is online is still awaited.
    waves_sent: int
    differences: list[DifferenceView]
    # The devices for which it is the latest change: waiting, trial, applied, failed or too-old.
    counts: dict[str, int]
    problems: dict[str, str]  # By device, for some of them.


class LayerView(BaseModel):
    scope: str
    device: str | None
    group: str | None
    select: dict[str, str]
    values: dict[str, Value]


class ValueView(BaseModel):
    value: Value
    source: str
    change: int | None = None


class DeviceSettingsView(BaseModel):
    device: str
    state: str
    reason: str
    values: dict[str, ValueView]  # In force, as far as the device has said.
    pending: list[DifferenceView]  # What it has not yet said that it has.
    problems: dict[str, str]  # Why a part is not as the server has it.
    holds: list[str]


def all_changes(work: Work) -> Results[SettingsChange]:
    return Results(work.db, select(SettingsChange).order_by(col(SettingsChange.id).desc()))


def in_words(work: Work, scope: Scope) -> str:
    return scope.in_words(_name(work, scope))


def difference(it: Difference) -> DifferenceView:
    return DifferenceView(key=it.key, old=it.old, new=it.new)


def change_view(work: Work, change: SettingsChange) -> ChangeView:
    return ChangeView(
        **change.model_dump(include={"id", "who", "created", "state", "reason", "waves_sent"}),
        scope=in_words(work, change.scope),
        settled=change.is_settled,
        differences=list(map(difference, change.differences)),
        counts=waves.counts(work, change),
        problems=dict(waves.troubled(work, change, MAX_TROUBLED)),
    )


def layer_views(work: Work) -> list[LayerView]:
    found = sorted(edits.every_layer(work).items(), key=lambda it: it[0].rank)
    return [
        LayerView(
            scope=in_words(work, scope),
            device=_name(work, scope),
            group=scope.group or None,
            select=dict(scope.select),
            values={key: shown_as_typed(key, layer[key].value) for key in sorted(layer)},
        )
        for scope, layer in found
        if not scope.device or inventory.ids_in(work, scope)
    ]


def of_device(work: Work, device: Device) -> DeviceSettingsView:
    row = documents.row_of(work, device) or SettingsOfDevice(
        device=device.id, state=Progress.APPLIED.value
    )
    local, told = device.hello.settings, device.status.settings if device.status else None
    held, refused = documents.held_by(device, row), told.refused if told else {}
    values = {key: ValueView(value=it, source="the default") for key, it in _DEFAULTS.items()}
    for key, value in local.values.items():
        source = "its own configuration" + ", which holds it" * is_under(key, local.hold)
        values[key] = ValueView(value=value, source=source)
    for it in held.origins if held else ():
        if part_of(it.key) not in refused:
            values[it.key] = ValueView(value=it.value, source=it.scope.in_words(), change=it.change)
    for part in refused.values():
        values |= {k: ValueView(value=v, source="an earlier change") for k, v in part.kept.items()}
    if values["metered"].value and values["heartbeat"].source == "the default":
        values["heartbeat"].value = "15m"
    state, reason = row.state, row.reason
    if told and told.on_trial and state == Progress.APPLIED:
        state = Progress.TRIAL.value
    if told and told.serial != (0, 0) and not held and documents.takes_settings(device):
        state, reason = "unknown", _UNKNOWN
    return DeviceSettingsView(
        device=device.name,
        state=state,
        reason=reason,
        values={key: values[key] for key in sorted(values) if _counts(key, values)},
        pending=list(_pending(held.origins if held else (), row)),
        problems=row.problems | {part: it.reason for part, it in refused.items()},
        holds=list(local.hold),
    )


def _counts(key: str, values: dict[str, ValueView]) -> bool:
    """A camera's keys mean nothing on a device that lacks the camera."""
    path = path_of(key)
    return path[0] != "cameras" or key_of((*path[:2], "source")) in values


def _pending(held: tuple[Origin, ...], row: SettingsOfDevice) -> Iterator[DifferenceView]:
    old, new = (
        {it.key: it for it in origins}
        for origins in (held, row.issued[-1].origins if row.issued else ())
    )
    for key in sorted({*old, *new}):
        if old.get(key) != new.get(key):
            before, after = (it[key].value if key in it else None for it in (old, new))
            yield DifferenceView(key=key, old=before, new=after)


def _name(work: Work, scope: Scope) -> str | None:
    return inventory.names_of(work, [scope.device])[scope.device] if scope.device else None
