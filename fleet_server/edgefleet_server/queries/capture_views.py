"""How capture fares on each device, and what keeps a device's samples from coming."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace
from pydantic import BaseModel, Field
from sqlalchemy import Text, type_coerce
from sqlmodel import col, func, select

from edgefleet_common.errors import InputError
from edgefleet_ota.formats import CAPTURE
from edgefleet_ota.messages import CaptureStatus
from edgefleet_ota.settings.capture import USUAL_VALUES, Capture
from edgefleet_ota.settings.keys import Flat, is_under, key_of
from edgefleet_ota.settings.values import read_values
from edgefleet_server.device_settings import documents
from edgefleet_server.devices import inventory
from edgefleet_server.domain.layers import Scope
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device, DeviceVersion
from edgefleet_server.store.tables.remote import SettingsOfDevice
from edgefleet_server.store.tables.samples import StoredSample


class CaptureView(BaseModel):
    device: str
    device_id: str
    model: str
    online: bool
    state: str = Field(
        description="capturing, full, stopped, off, too-old, or starting or stopping"
    )
    rules: dict[str, float | None]
    limit: int | None
    taken: dict[str, int] = Field(description="Since the last start, by rule.")
    kept: int = Field(description="On the device.")
    labelled: int
    waiting: int = Field(description="To be sent.")
    bytes: int
    stored: int = Field(description="On the server.")
    shares: bool
    sharing_limits: list[str]
    problem: str | None


class Obstacles(BaseModel):
    """Devices by name."""

    not_sharing: list[str]
    limited: list[str] = Field(description="They mask or blur what they share.")
    too_old: list[str]
    holding: list[str] = Field(
        description="Their own file holds these settings against the server."
    )


def concerned(work: Work, model: str, scope: Scope) -> list[str]:
    """Returns the ids of the devices in a scope that have the model, or settings to capture it."""
    plain = type_coerce(SettingsOfDevice.plain, Text)
    start = msgspec.json.encode(f"{key_of(('capture', model))}.").decode()[:-1]
    told = select(SettingsOfDevice.device).where(func.replace(plain, start, "") != plain)
    ids = {*work.db.exec(told), *work.db.exec(select(DeviceVersion.device).filter_by(model=model))}
    return [it for it in inventory.ids_in(work, scope) if it in ids]


def of_model(work: Work, model: str, ids: Sequence[str]) -> list[CaptureView]:
    stored = _stored(work, ids)
    return [_view(work, it, model, stored) for it in inventory.load(work, ids)]


def of_device(work: Work, device: Device) -> list[CaptureView]:
    row, stored = documents.row_of(work, device), _stored(work, [device.id])
    models = {*_captures(device, row.plain if row else {}), *(model for _, model in stored)}
    models.update(device.status.capture if device.status else ())
    return [_view(work, device, it, stored) for it in sorted(models)]


def obstacles(work: Work, model: str, scope: Scope) -> Obstacles:
    found = Obstacles(not_sharing=[], limited=[], too_old=[], holding=[])
    for device in inventory.load(work, inventory.ids_in(work, scope), Device.name, Device.hello):
        local, is_able = device.hello.settings, CAPTURE in device.hello.features
        for names, applies in (
            (found.too_old, not is_able),
            (found.not_sharing, is_able and not local.share_inputs),
            (found.limited, local.share_inputs and local.sharing_limits),
            (found.holding, is_under(key_of(("capture", model, "stopped")), local.hold)),
        ):
            names += [device.name] * bool(applies)
    return found


def _stored(work: Work, ids: Iterable[str]) -> dict[tuple[str, str], int]:
    keys = col(StoredSample.device), col(StoredSample.model)
    query = select(*keys, func.count()).where(keys[0].in_(list(ids))).group_by(*keys)
    return {(device, model): count for device, model, count in work.db.exec(query)}


def _captures(device: Device, given: Flat) -> dict[str, Capture]:
    values = device.hello.settings.values | given
    try:
        return read_values({k: it for k, it in values.items() if is_under(k, ["capture"])}).capture
    except (InputError, msgspec.ValidationError, TypeError):  # The device says what is wrong.
        return {}


def _view(
    work: Work, device: Device, model: str, stored: dict[tuple[str, str], int]
) -> CaptureView:
    row, local = documents.row_of(work, device), device.hello.settings
    held = documents.held_by(device, row) if row else None
    capture = _captures(device, row.plain if row else {}).get(model)
    heard = _captures(device, {it.key: it.value for it in held.origins} if held else {}).get(model)
    told = (device.status and device.status.capture.get(model)) or CaptureStatus()
    settings = device.status.settings if device.status else None
    refused = settings.refused.get(key_of(("capture", model))) if settings else None
    rules = capture.active_rules if capture else {}
    if CAPTURE not in device.hello.features:
        state = "too-old"
    elif not (capture and rules):
        state = "stopping" if heard and heard.active_rules else "stopped" if capture else "off"
    elif heard != capture:
        state = "starting"
    else:
        state = "full" if sum(told.taken.values()) >= capture.limit else "capturing"
    return CaptureView(
        **msgspec.structs.asdict(replace(told, problem=refused.reason) if refused else told),
        device=device.name,
        device_id=device.id,
        model=model,
        online=inventory.is_online(device, work.now),
        state=state,
        rules={
            name: None if it.value == USUAL_VALUES.get(name) else it.value
            for name, it in rules.items()
        },
        limit=capture.limit if capture and rules else None,
        stored=stored.get((device.id, model), 0),
        shares=local.share_inputs,
        sharing_limits=list(local.sharing_limits),
    )
