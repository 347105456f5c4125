"""Starts and stops capture, as changes to the settings under `capture.MODEL`.

A narrower scope's settings win over a wider one's. So a stop also goes into each narrower scope
that has a capture running, and a start clears those that were stopped.
"""

import secrets
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict
from sqlmodel import select

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.settings.capture import RULES, USUAL_VALUES, Capture, Rule
from edgefleet_ota.settings.keys import Flat, flatten, is_under, key_of, path_of
from edgefleet_server.device_settings import changes, edits
from edgefleet_server.device_settings.changes import Proposal
from edgefleet_server.devices import inventory
from edgefleet_server.domain import layers
from edgefleet_server.domain.layers import Edit, Layer, Scope
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts import windows
from edgefleet_server.store.columns import LAST_ID
from edgefleet_server.store.tables.registry import Release
from edgefleet_server.store.tables.remote import SettingsChange


def propose_start(work: Work, scope: Scope, model: str, capture: Capture) -> list[Proposal]:
    """Proposes the changes, with the scope's own first."""
    known = edits.every_layer(work)
    _require_model(work, model, known)
    capture.check()
    # Defaults are written too, so that nothing is inherited from a wider scope, such as its stop.
    table = asdict(capture) | {"run": secrets.token_hex(4), "windows": list(capture.windows)}
    table["rules"] = {name: _whole_rule(name, capture.rules.get(name)) for name in RULES}
    values = {k: it for k, it in flatten(table, ("capture", model)).items() if it is not None}
    earlier = [key for key in known.get(scope, {}) if is_under(key, [_key(model)])]
    found = [changes.propose(work, scope, values, earlier, from_file=False)]
    check_windows(found[0].edit.given)
    stopped, run = _key(model, "stopped"), _key(model, "run")
    for narrower, layer in _narrower(work, scope, known, stopped, has=True):
        over = (key for key, it in layer.items() if key == stopped or run in it.edit.given)
        found.append(
            _plain(narrower, layer, {}, tuple(it for it in over if is_under(it, [_key(model)])))
        )
    return found


def propose_stop(work: Work, scope: Scope, model: str) -> list[Proposal]:
    known = edits.every_layer(work)
    _require_model(work, model, known)
    given: Flat = {(stopped := _key(model, "stopped")): True}
    running = _narrower(work, scope, known, stopped, has=False)
    own = changes.propose(work, scope, given, (), from_file=False)
    return [own, *(_plain(narrower, layer, given, ()) for narrower, layer in running)]


def record(
    work: Work, who: str, proposals: list[Proposal], *, at_once: bool
) -> list[SettingsChange]:
    """Records the changes in the order in which they go out. A stop needs no trial in waves."""
    made = [changes.record(work, who, it) for it in proposals]
    for change in made:
        change.reaches_all = at_once
    return made


def rules_of(
    given: Mapping[str, float | None], disk: str | None, daily: str | None
) -> dict[str, Rule]:
    """With no rule given, all of them."""
    usual = Rule()
    return {
        name.strip().lower(): Rule(value=value, disk=disk or usual.disk, daily=daily or usual.daily)
        for name, value in (given or dict.fromkeys(RULES)).items()
    }


def may_start_capture(given: Flat, removed: tuple[str, ...]) -> bool:
    """Whether an edit does anything to capture, other than to stop it."""
    keys = (
        *removed,
        *(k for k, it in given.items() if not (k.endswith(".stopped") and it is True)),
    )
    return any(is_under(key, ["capture"]) for key in keys)


def check_windows(given: Flat) -> None:
    """The server minds them, so a device would not notice a wrong one."""
    for key, value in given.items():
        match path_of(key), value:
            case ("capture", _, "windows"), list(texts):
                list(map(windows.parse_window, texts))
            case ("capture", _, "timezone"), str(name) if not layers.has_placeholder(name):
                windows.zone(name)


def _whole_rule(name: str, rule: Rule | None) -> dict[str, object]:
    if rule is None:
        return {"enabled": False}
    return asdict(rule) | {"value": USUAL_VALUES.get(name) if rule.value is None else rule.value}


def _key(model: str, *rest: str) -> str:
    return key_of(("capture", model, *rest))


def _narrower(
    work: Work, scope: Scope, known: Mapping[Scope, Layer], key: str, *, has: bool
) -> Iterator[tuple[Scope, Layer]]:
    """Yields the layers within a scope that win over it, and give the key that value."""
    inside = set(inventory.ids_in(work, scope))
    for other, layer in known.items():
        is_within = other.rank > scope.rank and (not other.device or other.device in inside)
        if is_within and key in layer and bool(layer[key].value) is has:
            yield other, layer


def _plain(scope: Scope, layer: Layer, given: Flat, removed: tuple[str, ...]) -> Proposal:
    edit = Edit(LAST_ID, scope, given, removed, from_file=False)
    return Proposal(edit, layers.differences(layer, edit), 0, 0)


def _require_model(work: Work, model: str, known: Mapping[Scope, Layer]) -> None:
    names = work.db.exec(select(Release.name).where(Release.name != AGENT).distinct()).all()
    is_set = any(is_under(key, [_key(model)]) for layer in known.values() for key in layer)
    if model not in names and not is_set:
        advice = suggestion(model, names) if names else "Publish it first."
        raise InputError(f"No model is named {model}. {advice}")
