"""Labels, and choosing devices by them.

A device may label itself when it enrols, and never afterwards. Only the operator's labels count
where a release is restricted, and for the passwords in settings.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec
from sqlmodel import select

from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_pairs
from edgefleet_ota.messages import LABELS_RULE, Labels
from edgefleet_server.errors import UnknownError
from edgefleet_server.fleet import Work, once
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import Device, Group
from edgefleet_server.store.tables.registry import Release

MAX_TYPED = 8000
SITE_LABEL = "site"


class Labelled(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def labels(self) -> Mapping[str, str]: ...


def site_of(device: Labelled) -> str:
    return device.labels.get(SITE_LABEL) or device.name


def facts_of(device: Device) -> dict[str, str]:
    """A device's labels. `name` always means the device's name."""
    return device.labels | {"name": device.name}


def matches(device: Device, selector: Mapping[str, str]) -> bool:
    facts = facts_of(device)
    return all(facts.get(key) == value for key, value in selector.items())


def is_allowed(device: Device, restriction: Mapping[str, Sequence[str]]) -> bool:
    return all(
        key in device.granted and device.labels.get(key) in values
        for key, values in restriction.items()
    )


def in_words(restriction: Mapping[str, Sequence[str]]) -> str:
    return " and ".join(f"{key}={','.join(values)}" for key, values in restriction.items())


def restricting_keys(work: Work) -> set[str]:
    return {key for restriction in work.db.exec(select(Release.restriction)) for key in restriction}


def grant(device: Device, changes: Mapping[str, str]) -> None:
    """Sets labels on an operator's authority. An empty value removes its label."""
    merged = {**device.labels, **changes}
    device.labels = checked({key: value for key, value in merged.items() if value})
    device.granted = tuple(sorted({*device.granted, *changes} & device.labels.keys()))


def checked(labels: dict[str, str]) -> dict[str, str]:
    try:
        msgspec.convert(labels, Labels)
    except msgspec.ValidationError:
        raise InputError(LABELS_RULE) from None
    return labels


def typed_pairs(text: str) -> dict[str, str]:
    """Parses labels such as `site=north, line=3`. A value ends only where the next key begins."""
    if len(text) > MAX_TYPED:
        raise InputError(f"Labels may take at most {MAX_TYPED} characters.")
    text = " ".join(text.split()).strip(",; ")
    return parse_pairs(re.split(r"[,; ]{1,3}(?=[\w./-]{1,63} ?=)", text) if text else [])


def find_group(work: Work, name: str) -> Group:
    if (group := work.db.get(Group, name)) is None:
        raise UnknownError(f"There is no group {name!r}. See `edgefleet group list`.")
    return group


def all_groups(work: Work) -> Results[Group]:
    return Results(work.db, select(Group).order_by(Group.name))


@once
def group_selectors(work: Work) -> dict[str, dict[str, str]]:
    return {it.name: it.select for it in work.db.exec(select(Group))}


def group_names(work: Work) -> Sequence[str]:
    return work.db.exec(select(Group.name).order_by(Group.name)).all()


def group_exists(work: Work, name: str) -> bool:
    return work.db.get(Group, name) is not None


def selectors(work: Work, select: Mapping[str, str], group: str | None) -> list[Mapping[str, str]]:
    """Returns the selectors that a device must all match. A group is looked up each time."""
    return [select, *([find_group(work, group).select] if group else [])]
