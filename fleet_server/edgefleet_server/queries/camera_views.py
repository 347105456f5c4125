"""A device's cameras as the API and the pages show them: how each is set, and how it is doing."""

from pydantic import BaseModel, Field

from edgefleet_common.toml import suggestion
from edgefleet_ota.counts import CameraState
from edgefleet_ota.settings.keys import Flat, Value, is_under, key_of, path_of
from edgefleet_ota.settings.values import MICROPHONE
from edgefleet_server.device_settings import edits
from edgefleet_server.domain.layers import Scope
from edgefleet_server.errors import UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.queries import settings_views
from edgefleet_server.store.tables.cameras import CamerasOfDevice
from edgefleet_server.store.tables.devices import Device

RULE_TABLES = ("lines", "zones", "states", "sounds")
_Cameras = dict[str, dict[tuple[str, ...], Value]]  # By name, and the path under that.


class CameraView(BaseModel):
    name: str
    model: str
    state: str = Field(description="watching, stopped, off, or unknown until it has reported")
    problem: str | None = Field(description="Why it is stopped.")
    warning: str | None = Field(description="Why its model gives a rule nothing to count.")
    fps: float | None
    width: int | None
    height: int | None
    decoder: str | None
    reported: float | None = Field(description="When the device said so.")
    shares_inputs: bool = Field(description="Whether its device gives snapshots.")
    rules: dict[str, str] = Field(description="Each is a line, a zone, a state or a sound.")
    listens: bool = Field(description="Whether it gives sound, and not pictures.")


class DrawnRule(BaseModel):
    table: str
    name: str
    inherited: Flat  # From the device's own file, the fleet and its groups.
    own: Flat  # What is set for this device, which alone can be taken away here.
    held: bool


def of_device(work: Work, device: Device) -> list[CameraView]:
    values = {key: it.value for key, it in settings_views.of_device(work, device).values.items()}
    row, views = work.db.get(CamerasOfDevice, device.id), []
    for name, keys in sorted(_by_camera(values).items()):
        is_on = keys.get(("enabled",), True)
        told = row.states.get(name) if row and is_on else None
        state = "stopped" if told and told.problem else "watching" if told else "unknown"
        seen = told or CameraState()
        rules = {it[1]: it[0][:-1] for it in keys if len(it) == 3 and it[0] in RULE_TABLES}
        is_microphone = str(keys.get(("source",))).startswith(MICROPHONE)
        views.append(
            CameraView(
                name=name,
                model=str(keys.get(("model",), "")),
                state=state if is_on else "off",
                problem=seen.problem,
                warning=seen.warning,
                fps=seen.fps if state == "watching" else None,
                width=seen.width or None,
                height=seen.height or None,
                decoder=seen.decoder or None,
                reported=row.through if row and told else None,
                shares_inputs=device.hello.settings.share_inputs,
                rules=rules,
                listens=is_microphone or bool(keys.get(("listen",))) or "sound" in rules.values(),
            )
        )
    return views


def find(work: Work, device: Device, name: str) -> CameraView:
    views = of_device(work, device)
    if not (found := [it for it in views if it.name == name]):
        known = [it.name for it in views]
        advice = suggestion(name, known) if known else "Give it one with `edgefleet settings set`."
        raise UnknownError(f"{device.name} has no camera {name[:80]!r}. {advice}")
    return found[0]


def own_cameras(work: Work, device: Device) -> set[str]:
    """Returns the cameras that the device would lack without its own settings."""
    inherited, own = _inherited_and_own(work, device)
    return {name for name in own if ("source",) not in inherited.get(name, {})}


def drawn_rules(work: Work, device: Device, camera: str) -> list[DrawnRule]:
    """Returns a camera's lines and zones as operators last left them, whatever has gone out."""
    below, above = (it.get(camera, {}) for it in _inherited_and_own(work, device))
    rules, hold = [], device.hello.settings.hold
    for table, name, _ in sorted(it for it in below | above if it[2:] == ("points",)):
        inherited, ours = (
            {path[2]: it for path, it in keys.items() if path[:-1] == (table, name)}
            for keys in (below, above)
        )
        held = is_under(key_of(("cameras", camera, table, name, "points")), hold)
        rules.append(DrawnRule(table=table, name=name, inherited=inherited, own=ours, held=held))
    return [it for it in rules if it.table in ("lines", "zones")]


def _inherited_and_own(work: Work, device: Device) -> tuple[_Cameras, _Cameras]:
    layers = edits.every_layer(work)
    shared = edits.resolve_with(work, device, (it for it in layers.items() if not it[0].device))
    own = {key: it.value for key, it in layers.get(Scope(device.id), {}).items()}
    return _by_camera(device.hello.settings.values | shared.values), _by_camera(own)


def _by_camera(values: Flat) -> _Cameras:
    cameras: _Cameras = {}
    for key, value in values.items():
        if len(path := path_of(key)) > 2 and path[0] == "cameras":
            cameras.setdefault(path[1], {})[path[2:]] = value
    return cameras
