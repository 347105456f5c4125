"""Decides which parts of its server's settings a device takes, tries, and goes back from.

Each part goes its own way. So a camera's wrong address holds up no threshold, then or later.
"""

from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from edgefleet_common.errors import InputError
from edgefleet_ota.assignment import Serial
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.messages import MAX_TEXT, RefusedPart, SettingsStatus
from edgefleet_ota.settings.document import DeviceSettings
from edgefleet_ota.settings.keys import Flat, Value, by_part, is_under, path_of
from edgefleet_ota.settings.values import (
    CONFINING_OPTIONS,
    HIDDEN,
    Values,
    checked,
    is_safe_option,
    read_values,
    shown,
)

MAX_REPORTED = 20  # Parts, so that a status stays within one packet.
MAX_TOLD, MAX_TOLD_TEXT = 100, 200


class Refused(msgspec.Struct, frozen=True):
    values: Flat
    reason: str


class SettingsState(msgspec.Struct, frozen=True, kw_only=True):
    """The record in `settings.json`. All of it is by part."""

    format: int = FORMAT
    device: str = ""
    serial: Serial = (0, 0)
    attempt: int = 0
    parts: dict[str, Flat] = {}  # In force.
    on_trial: dict[str, Flat] = {}  # What each would go back to.
    refused: dict[str, Refused] = {}
    # What `threads` was before it passed its trial. A release may be found too slow only later.
    earlier_threads: Flat | None = None
    hidden: tuple[str, ...] = ()  # Keys of which no part is shown, as the server has asked.
    # On a sealed device's disk: the whole record, encrypted. The rest then has no secret part.
    sealed: bytes | None = None
    withheld: tuple[str, ...] = ()  # The parts in force that only `sealed` has.

    @property
    def values(self) -> Flat:
        return {key: value for part in self.parts.values() for key, value in part.items()}

    def withheld_from(self, table: str, hold: tuple[str, ...]) -> set[str]:
        """The names of the cameras, or of the outputs, whose settings wait for the TPM."""
        paths = (path_of(part) for part in self.withheld if not is_under(part, hold))
        return {path[1] for path in paths if path[0] == table}


def in_force(
    local: Flat, hold: tuple[str, ...], remote: Mapping[str, Value]
) -> tuple[Values, Flat]:
    """The server's values over the device's own, and those of the server's that count."""
    given = {key: it for key, it in remote.items() if not is_under(key, hold)}
    values, cameras = read_values(local | given), {}
    sources = {path[1] for path in map(path_of, given) if path[::2] == ("cameras", "source")}
    for name, camera in values.cameras.items():
        if name in sources:  # Local options were meant for the local source, and may be secret.
            options = {key: it for key, it in camera.options.items() if is_safe_option(key, it)}
            confining = CONFINING_OPTIONS if camera.source.startswith(("rtsp", "http")) else {}
            camera = replace(camera, options={**options, **confining})
        if camera.enabled:
            cameras[name] = camera
    outputs = {name: it for name, it in values.outputs.items() if it.enabled}
    return replace(values, cameras=cameras, outputs=outputs), given


def received(
    state: SettingsState,
    document: DeviceSettings,
    secrets: Flat,
    check: Callable[[Flat], object],
    is_at_risk: Callable[[str], bool],
) -> SettingsState:
    """The record after a document. `check` raises for values that cannot stand together.

    A part that `is_at_risk` works now and could break, so it goes on trial.
    """
    if document.serial <= state.serial:
        return state
    wanted = by_part(document.values | secrets)
    refused = state.refused if document.attempt == state.attempt else {}
    refused = {part: it for part, it in refused.items() if it.values == wanted.get(part, {})}
    state = replace(state, serial=document.serial, attempt=document.attempt, refused=refused)
    # An earlier value may stay in force, or come back, so a key stays hidden while it has one.
    held = {key for it in (*state.parts.values(), *state.on_trial.values()) for key in it}
    state = replace(state, hidden=tuple(sorted(held & {*state.hidden} | {*document.hidden})))
    # What goes away comes first, to make room.
    for part in [*(state.parts.keys() - wanted.keys()), *wanted]:
        old, new = state.parts.get(part, {}), wanted.get(part, {})
        if new == old or part in refused or part in document.keep:
            continue
        try:
            changed = _with_part(state, part, {key: checked(key, it) for key, it in new.items()})
            check(changed.values)
        except InputError as error:
            state = _with_refusal(state, part, new, str(error))
            continue
        trials = ({part: old} if is_at_risk(part) else {}) | state.on_trial
        if trials.get(part) == new:  # It is back at what was known to work.
            del trials[part]
        state = replace(changed, on_trial=trials)
    return state


def passed(state: SettingsState, part: str) -> SettingsState:
    earlier = state.on_trial[part] if part == "threads" else state.earlier_threads
    trials = {key: it for key, it in state.on_trial.items() if key != part}
    return replace(state, on_trial=trials, earlier_threads=earlier)


def went_back(state: SettingsState, part: str, reason: str) -> SettingsState:
    refusing = _with_refusal(state, part, state.parts.get(part, {}), reason)
    back = passed(_with_part(refusing, part, state.on_trial[part]), part)
    return replace(back, earlier_threads=None) if part == "threads" else back


def threads_doubted(state: SettingsState) -> SettingsState:
    """Puts the latest change of `threads` on trial again, if there is one to go back from."""
    if state.earlier_threads in (None, state.parts.get("threads", {})):
        return state
    return replace(state, on_trial={"threads": state.earlier_threads or {}} | state.on_trial)


def status_of(state: SettingsState) -> SettingsStatus:
    refused = {
        part: RefusedPart(it.reason, without_secrets(state.parts.get(part, {}), state.hidden))
        for part, it in list(state.refused.items())[-MAX_REPORTED:]
    }
    return SettingsStatus(state.serial, tuple(state.on_trial), refused)


def without_secrets(values: Flat, hidden: tuple[str, ...] = ()) -> Flat:
    """Values as the server may see them, few enough for one packet."""
    told: Flat = {}
    for key, value in sorted(values.items(), key=lambda it: len(path_of(it[0])))[:MAX_TOLD]:
        safe = _masked(key, value, hidden)
        told[key] = safe[:MAX_TOLD_TEXT] if isinstance(safe, str) else safe
    return told


def public_parts(state: SettingsState) -> SettingsState:
    """The record without each part that has a password."""

    def is_public(values: Flat) -> bool:
        return all(_masked(key, it, state.hidden) == it for key, it in values.items())

    parts = {part: it for part, it in state.parts.items() if is_public(it)}
    withheld = tuple(sorted(state.parts.keys() - parts.keys()))
    trials = {part: it for part, it in state.on_trial.items() if is_public(it)}
    return replace(
        state,
        parts=parts,
        on_trial={part: it for part, it in trials.items() if part not in withheld},
        refused={part: it for part, it in state.refused.items() if is_public(it.values)},
        withheld=withheld,
    )


def _masked(key: str, value: Value, hidden: tuple[str, ...]) -> Value:
    is_option = (path := path_of(key))[::2] == ("cameras", "options")
    is_hidden = key in hidden or (is_option and not is_safe_option(path[3], value))
    return HIDDEN if is_hidden else shown(key, value)


def _with_part(state: SettingsState, part: str, values: Flat) -> SettingsState:
    return replace(state, parts={k: it for k, it in (state.parts | {part: values}).items() if it})


def _with_refusal(state: SettingsState, part: str, values: Flat, reason: str) -> SettingsState:
    refusal = Refused(values, reason[:MAX_TEXT])
    return replace(state, refused=state.refused | {part: refusal})
