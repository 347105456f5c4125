"""Works out a device's settings from the edits that operators have made. No I/O.

The fleet's come first, then those of its groups and selections, and then its own. Among groups and
selections, the later edit wins.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_ota.messages import LocalSettings
from edgefleet_ota.settings import values as rules
from edgefleet_ota.settings.document import MAX_BYTES
from edgefleet_ota.settings.keys import Flat, Value, by_part, is_under, path_of

_PLACEHOLDER = re.compile(r"\{(?:name|(labels|secrets)\.([^{}]+))\}")


class Scope(msgspec.Struct, frozen=True, omit_defaults=True):
    """Whom something is for: one device, or those that match. With nothing, the whole fleet."""

    device: str = ""  # Its id.
    group: str = ""
    select: tuple[tuple[str, str], ...] = ()  # Sorted.

    @property
    def rank(self) -> int:
        return 2 if self.device else int(bool(self.group or self.select))

    def covers(
        self, device: str, facts: Mapping[str, str], groups: Mapping[str, Mapping[str, str]]
    ) -> bool:
        """`facts` are the device's labels, with its name."""
        if self.device not in ("", device) or (self.group and self.group not in groups):
            return False
        return all(facts.get(key) == value for key, value in self.wanted(groups))

    def wanted(self, groups: Mapping[str, Mapping[str, str]]) -> tuple[tuple[str, str], ...]:
        return (*self.select, *groups.get(self.group, {}).items())

    def in_words(self, device_name: str | None = None) -> str:
        if self.device:
            return f"the device {device_name}" if device_name else "this device"
        among = (
            f"the group {self.group}" if self.group else "devices" if self.select else "the fleet"
        )
        return among + f" with {', '.join(map('='.join, self.select))}" * bool(self.select)


class Edit(NamedTuple):
    change: int
    scope: Scope
    given: Flat
    removed: tuple[str, ...]
    from_file: bool


class Entry(NamedTuple):
    value: Value
    edit: Edit


Layer = dict[str, Entry]


class Difference(msgspec.Struct, frozen=True, array_like=True):
    key: str
    old: Value | None
    new: Value | None


class Origin(msgspec.Struct, frozen=True, array_like=True):
    """One value with no password, and where it comes from."""

    key: str
    value: Value
    scope: Scope
    change: int

    @property
    def has_unmarked_secret(self) -> bool:
        """Whether a secret stands where the look of an address does not give it away."""
        plain = str(self.value).replace(rules.HIDDEN, "word")
        return rules.is_secret(self.key) and rules.shown(self.key, plain) != self.value


class Resolved(NamedTuple):
    values: Flat
    origins: tuple[Origin, ...]
    problems: dict[str, str]  # Why a part has no values, and so stays as the device has it.


def layers_of(edits: Iterable[Edit]) -> dict[Scope, Layer]:
    """Each scope's settings after these edits, oldest first."""
    layers: dict[Scope, Layer] = {}
    for edit in edits:
        layer = layers.setdefault(edit.scope, {})
        for key in edit.removed:
            layer.pop(key, None)
        layer.update({key: Entry(value, edit) for key, value in edit.given.items()})
    return layers


def has_placeholder(value: object) -> bool:
    return isinstance(value, str) and bool(_PLACEHOLDER.search(value))


def labels_in(value: Value) -> set[str]:
    return {name for kind, name in _PLACEHOLDER.findall(str(value)) if kind == "labels"}


def differences(old: Layer, edit: Edit) -> tuple[Difference, ...]:
    def seen(key: str, value: Value | None) -> Value | None:
        return None if value is None else shown_as_typed(key, value)

    after: dict[str, Value | None] = {**dict.fromkeys(edit.removed), **edit.given}
    before = {key: old[key].value if key in old else None for key in after}
    return tuple(
        Difference(key, seen(key, before[key]), seen(key, after[key]))
        for key in sorted(after)
        if before[key] != after[key]
    )


def shown_as_typed(key: str, value: Value) -> Value:
    """Hides passwords, but not a placeholder that stands for one."""
    hidden = rules.shown(key, value)
    pattern = re.escape(str(hidden)).replace(
        re.escape(rules.HIDDEN), r"\{(secrets|labels)\.[^{}]+\}"
    )
    return value if path_of(key)[0] != "secrets" and re.fullmatch(pattern, str(value)) else hidden


def resolve(
    layers: Iterable[Layer],
    facts: Mapping[str, str],
    local: LocalSettings,
    claimed: Mapping[Scope, str],
) -> Resolved:
    """One device's values from the layers that cover it, without the keys that it holds.

    `claimed` has each scope that it is in only by a label that it gave itself, with that label.
    """
    entries = (it for layer in layers for it in layer.items())
    won = dict(sorted(entries, key=lambda it: (it[1].edit.scope.rank, it[1].edit.change)))
    secrets = {path_of(key)[1]: str(it.value) for key, it in won.items() if _is_a_secret(key)}
    typed = {
        k: it.value for k, it in won.items() if not (_is_a_secret(k) or is_under(k, local.hold))
    }
    resolved = Resolved({}, (), {})
    for part, templates in sorted(by_part(typed).items()):
        try:
            _check_passwords_are_its_due(templates, won, claimed)
            values = dict(templates)
            for key in (key for key, it in templates.items() if has_placeholder(it)):
                values[key] = rules.checked(key, _fill(key, templates[key], facts, secrets))
            if path_of(part)[0] in ("cameras", "outputs"):
                _check_together(resolved.values | values, local)
            if len(msgspec.json.encode(resolved.values | values)) > MAX_BYTES:
                raise InputError(f"A device's settings may take {MAX_BYTES // 1000} kB.")
        except InputError as error:
            resolved.problems[part] = str(error)
        else:
            resolved.values.update(values)
    hidden, origins = dict.fromkeys(secrets, rules.HIDDEN), []
    for key, value in sorted(resolved.values.items()):
        if rules.is_secret(key):
            value = rules.shown(key, _fill(key, typed[key], facts, hidden))
        origins.append(Origin(key, value, won[key].edit.scope, won[key].edit.change))
    return resolved._replace(origins=tuple(origins))


def _is_a_secret(key: str) -> bool:
    return path_of(key)[0] == "secrets"


def _check_passwords_are_its_due(templates: Flat, won: Layer, claimed: Mapping[Scope, str]) -> None:
    """Or whoever holds a join token could get any site's passwords, by naming that site."""
    secrets = {path_of(key)[1]: it for key, it in won.items() if claimed and _is_a_secret(key)}
    for key, template in templates.items() if claimed else ():
        named = (name for kind, name in _PLACEHOLDER.findall(str(template)) if kind == "secrets")
        sources = [secrets[name] for name in named if name in secrets]
        sources += [won[key]] if shown_as_typed(key, template) != template else []
        for entry in sources:
            if label := claimed.get(entry.edit.scope):
                raise InputError(
                    f"{key} has a password for devices with {label}, and this one gave itself "
                    f"that label. Confirm it with `edgefleet device set NAME --label {label}`."
                )


def _check_together(values: Flat, local: LocalSettings) -> None:
    """A device may have told only some of its own values. It checks the whole again itself."""
    try:
        rules.read_values(local.values)
    except (InputError, msgspec.ValidationError):
        return
    rules.read_values(local.values | values)


def _fill(key: str, template: Value, facts: Mapping[str, str], secrets: Mapping[str, str]) -> Value:
    """Puts in labels and secrets. Inside a URL, they cannot change what its other parts mean."""
    if not (isinstance(template, str) and has_placeholder(template)):
        return template

    def text(match: re.Match[str]) -> str:
        kind, name = match[1], match[2] or "name"
        if kind == "secrets" and not rules.is_secret(key):
            raise InputError(f"{key} cannot use a secret. Only an address can.")
        if (found := (secrets if kind == "secrets" else facts).get(name)) is None:
            missing = (
                f"no secrets.{name} is set for it"
                if kind == "secrets"
                else f"it has no label {name}"
            )
            raise InputError(f"{key} uses {match[0]}, and {missing}.")
        return (
            quote(found, safe="*" if kind == "secrets" else ":/[]") if "://" in template else found
        )

    return _PLACEHOLDER.sub(text, template)
