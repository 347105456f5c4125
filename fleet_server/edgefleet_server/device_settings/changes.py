"""Checks a change of settings against the fleet, records it, and takes one back."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlmodel import col, select

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_common.wording import name_some
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.settings import values as rules
from edgefleet_ota.settings.keys import Flat, Value, is_under, key_of, part_of, path_of
from edgefleet_server.device_settings import edits
from edgefleet_server.device_settings.documents import takes_settings
from edgefleet_server.device_settings.edits import ChangeState
from edgefleet_server.devices import inventory
from edgefleet_server.domain import layers
from edgefleet_server.domain.layers import Difference, Edit, Entry, Layer, Scope
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.registry import comparisons
from edgefleet_server.store.columns import LAST_ID
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Release
from edgefleet_server.store.tables.remote import SettingsChange

MAX_KEYS = 2000  # For one scope.
MAX_NAMED = 3
_READ = (Device.name, Device.labels, Device.hello, Device.approved, Device.revoked, Device.retiring)


@dataclass(frozen=True)
class Proposal:
    edit: Edit
    differences: tuple[Difference, ...]
    devices: int  # Whose settings it alters.
    holding: int  # Whose own file holds some of its keys.


def propose(
    work: Work, scope: Scope, given: Mapping[str, object], unset: Sequence[str], *, from_file: bool
) -> Proposal:
    """Raises, and names the cause, if any device in the scope could not take the change.

    A file also unsets what an earlier file set for the scope, and no longer has.
    """
    known = edits.every_layer(work)
    layer, values = known.get(scope, {}), _typed(given)
    for prefix in unset:
        if not any(is_under(key, [prefix]) for key in layer):
            where = scope.in_words(inventory.names_of(work, [scope.device]).get(scope.device))
            raise InputError(f"{prefix} is not set for {where}. See `edgefleet settings list`.")
    gone = (k for k, it in layer.items() if is_under(k, unset) or (from_file and it.edit.from_file))
    removed = tuple(it for it in gone if it not in values)
    if from_file:  # Or rolling back an earlier file would leave what this one only repeats.
        values = {k: it for k, it in values.items() if k not in layer or layer[k].value != it}
    edit = Edit(LAST_ID, scope, values, removed, from_file)
    after = {key: it for key, it in layer.items() if key not in edit.removed}
    after |= {key: Entry(value, edit) for key, value in values.items()}
    if len(after) > MAX_KEYS:
        raise InputError(f"The settings for one choice of devices may have {MAX_KEYS} keys.")
    _check_names(work, values)
    altered, holding = _check_devices(work, edit, known, known | {scope: after})
    return Proposal(edit, layers.differences(layer, edit), altered, holding)


def record(work: Work, who: str, proposal: Proposal) -> SettingsChange:
    edit = proposal.edit
    change = SettingsChange(
        scope=edit.scope,
        device=edit.scope.device,
        given={key: layers.shown_as_typed(key, it) for key, it in edit.given.items()},
        secrets=edits.encrypted(
            work, {k: it for k, it in edit.given.items() if rules.is_secret(k)}
        ),
        removed=edit.removed,
        from_file=edit.from_file,
        differences=proposal.differences,
        who=who,
        created=work.now,
        state=ChangeState.QUEUED.value,
    )
    work.db.add(change)
    work.db.flush()
    return change


def find(work: Work, number: int) -> SettingsChange:
    if (change := work.db.get(SettingsChange, number)) is None:
        raise UnknownError(f"There is no change {number}. See `edgefleet settings history`.")
    return change


def roll_back(change: SettingsChange, reason: str) -> None:
    """Drops the change's edit, so its keys go back to what the other changes say."""
    if change.state == ChangeState.ROLLED_BACK:
        raise ConflictError(f"Change {change.id} was rolled back already.")
    change.state, change.reason = ChangeState.ROLLED_BACK.value, reason
    change.wave_began, change.reaches_all, change.is_settled = 0, False, False


def _typed(given: Mapping[str, object]) -> Flat:
    values: Flat = {}
    for typed_key, value in given.items():
        rules.type_of(key := key_of(path_of(typed_key)))
        if path_of(key)[0] == "secrets":
            values[key] = rules.checked(key, str(value) if type(value) is int else value)
        elif (
            isinstance(value, str)
            and layers.has_placeholder(value)
            and len(value) <= rules.MAX_VALUE
        ):
            values[key] = value  # It is checked for each device.
        else:
            values[key] = rules.checked(key, value)
        if rules.HIDDEN in str(value):
            raise InputError(
                f"{key} holds {rules.HIDDEN}, as settings are shown. Give the password."
            )
    return values


def _check_names(work: Work, values: Flat) -> None:
    """A mistyped model or class would change nothing, with no sign of it."""
    versions: dict[str, list[str]] = defaultdict(list)
    live = select(Release.name, Release.version).where(col(Release.collected).is_(None))
    for name, version in work.db.exec(live.where(Release.name != AGENT)):
        versions[name].append(version)
    for key in values:
        kind, *rest = path_of(key)
        if kind not in ("cameras", "models"):
            continue
        model = rest[0] if kind == "models" else values.get(key_of((kind, rest[0], "model")))
        named = values[key] if rest[-1] == "classes" else []
        labels = rest[2:] if rest[1] == "class_thresholds" else named
        if not layers.has_placeholder(model) and isinstance(labels, list):
            _check_model(work, key, model, labels, versions)


def _check_model(
    work: Work, key: str, model: Value | None, labels: list[str], versions: Mapping[str, list[str]]
) -> None:
    if model is not None and str(model) not in versions:
        advice = suggestion(str(model), versions) if versions else "Publish it first."
        raise InputError(f"No model is named {model}. {advice}")
    releases = [(it, v) for it in ([str(model)] if model else versions) for v in versions[it]]
    if path_of(key)[0] == "models" and not any(
        comparisons.has_classes(work, *it) for it in releases
    ):
        raise InputError(f"{model} has no classes, so it takes no threshold or top_k.")
    is_final = labels and path_of(key)[-1] == "classes"  # Thresholds come before the steps.
    if is_final and model and any(comparisons.may_rename(work, *it) for it in releases):
        return
    for label in labels:
        known = [comparisons.labels_of(work, *it) for it in releases]
        if not any(label in it or (not it and label.isdecimal()) for it in known):
            advice = _nearest(label, {name for it in known for name in it})
            raise InputError(f"{model or 'The fleet'} has no class {label!r}. {advice}")


def _nearest(word: str, names: Collection[str]) -> str:
    return suggestion(word, sorted(names))[:200] if names else "Its classes go by number."


def _check_devices(
    work: Work, edit: Edit, before: dict[Scope, Layer], after: dict[Scope, Layer]
) -> tuple[int, int]:
    altered = holding = count = 0
    faults: dict[str, list[str]] = defaultdict(list)
    lacking = {part_of(key) for key in edit.given if path_of(key)[0] == "cameras"}
    shared = [scope for scope in after if not scope.device]
    for device in filter(
        takes_settings, inventory.load(work, inventory.ids_in(work, edit.scope), *_READ)
    ):
        scopes, local = (*shared, Scope(device.id)), device.hello.settings
        old, new = (
            edits.resolve_with(work, device, ((it, known.get(it, {})) for it in scopes))
            for known in (before, after)
        )
        for part, why in new.problems.items():
            if part not in old.problems or part in map(part_of, edit.given):
                faults[why].append(device.name)
        lacking -= {it for it in lacking if f"{it}.source" in {*new.values, *local.values}}
        held = [key for key in edit.given if is_under(key, local.hold)]
        if held and edit.scope.device:
            raise ConflictError(f"{device.name} holds {held[0]} in its own agent.toml.")
        count, altered, holding = (
            count + 1,
            altered + (old.values != new.values),
            holding + bool(held),
        )
    for why, names in faults.items():
        raise InputError(f"{name_some(names, MAX_NAMED)} cannot take that. {why}")
    lacking = {it for it in lacking if f"{it}.source" not in edit.given}
    if count and lacking:
        raise InputError(
            f"None of these devices has {min(lacking)}. Give its source and model too."
        )
    if not count and edit.scope.select and edit.given and edit.scope not in before:
        raise ConflictError("No device matches. For devices that are still to come, make a group.")
    return altered, holding
