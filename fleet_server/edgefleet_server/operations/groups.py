"""Saves and deletes groups of devices."""

from collections.abc import Mapping

from sqlmodel import col, select

from edgefleet_server.device_settings import edits
from edgefleet_server.devices import labels
from edgefleet_server.domain.states import OPEN
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Group
from edgefleet_server.store.tables.rollouts import Rollout


def save(work: Work, name: str, selector: Mapping[str, str]) -> Mapping[str, str]:
    """Returns what the group selected before, or else what it does now."""
    before = labels.group_selectors(work).get(name, selector)
    work.db.merge(Group(name=name, select=labels.checked(dict(selector))))
    return before


def delete(work: Work, name: str) -> None:
    """Deletes a group that no open rollout uses. Its finished rollouts then take no new devices."""
    work.db.delete(labels.find_group(work, name))
    if any(scope.group == name for scope in edits.every_layer(work)):
        raise ConflictError(f"The group {name} has settings. Unset them first.")
    if any(scope.group == name for scope in edits.under_way(work)):
        raise ConflictError(f"A change of settings is on its way to {name}. Wait for its end.")
    for rollout in work.db.exec(select(Rollout).where(col(Rollout.followed))):
        if rollout.plan.group == name and rollout.state in OPEN:
            raise ConflictError(f"Rollout {rollout.id} uses that group. Finish or abort it first.")
        rollout.followed = rollout.plan.group != name
