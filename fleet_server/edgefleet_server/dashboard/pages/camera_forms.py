"""Adding, changing and removing a camera. Each is one change of its device's own settings."""

from collections.abc import Mapping

from fastapi import APIRouter

from edgefleet_common.errors import InputError
from edgefleet_ota.settings.keys import Flat, key_of
from edgefleet_server.api.common import Body, Ctx
from edgefleet_server.dashboard.forms import Done
from edgefleet_server.dashboard.pages.device_settings import send
from edgefleet_server.device_settings import edits
from edgefleet_server.devices import inventory
from edgefleet_server.domain.layers import Scope

router = APIRouter()

_ACTION = "change_settings"  # In the audit log.


class Edit(Body):
    """The fields that were changed. An empty one is unset."""

    source: str | None = None
    model: str | None = None
    classes: str | None = None
    max_fps: str | None = None
    enabled: bool | None = None


class NewCamera(Edit):
    name: str
    source: str
    model: str


@router.post("/devices/{name}/cameras", name=_ACTION)
def add_camera(ctx: Ctx, name: str, form: NewCamera) -> Done:
    with ctx.fleet.read() as work:
        device = inventory.find_device(work, name)
        given = edits.resolve_with(work, device, edits.every_layer(work).items()).values
    camera = form.name.strip()
    if _key(camera, "source") in device.hello.settings.values | given:
        raise InputError(f"{device.name} already has a camera {camera}. Choose another name.")
    values = {_key(camera, field): it for field, it in _typed(form).items() if it not in ("", [])}
    return send(ctx, device=device.id, values=values)


@router.post("/devices/{name}/cameras/{camera}", name=_ACTION)
def change_camera(ctx: Ctx, name: str, camera: str, form: Edit) -> Done:
    values = {_key(camera, field): it for field, it in _typed(form).items()}
    with ctx.fleet.read() as work:
        device = inventory.find_device(work, name)
        own = edits.every_layer(work).get(Scope(device.id), {})
    # No classes is a value, which overrides a group's. No limit is only the lack of one.
    if unset := [key for key, it in values.items() if it == ""]:
        _check_own(unset, own)
    values = {key: it for key, it in values.items() if key not in unset}
    return send(ctx, device=device.id, values=values, unset=unset)


@router.delete("/devices/{name}/cameras/{camera}", name=_ACTION)
def remove_camera(ctx: Ctx, name: str, camera: str) -> Done:
    return send(ctx, device=name, unset=[key_of(("cameras", camera))])


def _key(camera: str, field: str) -> str:
    return key_of(("cameras", camera, field))


def _typed(form: Edit) -> Flat:
    fields = form.model_dump(exclude={"name"}, exclude_none=True)
    typed: Flat = {name: it.strip() if isinstance(it, str) else it for name, it in fields.items()}
    if form.classes is not None:
        typed["classes"] = [it.strip() for it in form.classes.split(";") if it.strip()]
    return typed


def _check_own(keys: list[str], own: Mapping[str, object]) -> None:
    for key in (it for it in keys if it not in own):
        raise InputError(
            f"{key} comes from the device's own file, a group or the fleet. It can be changed "
            "here, but cleared only there."
        )
