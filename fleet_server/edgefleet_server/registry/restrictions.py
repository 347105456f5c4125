"""Where a model may go. A restriction holds for every version, until an admin changes it.

Each release carries its model's restriction. Only `change` and a new release write it.
"""

from collections.abc import Mapping, Sequence

from sqlmodel import select

from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.registry import Release

Restriction = Mapping[str, Sequence[str]]  # For each key, the values that a label may have.


def of(work: Work, model: str) -> dict[str, tuple[str, ...]]:
    """Returns a model's restriction, which is empty if any device may have the model."""
    if (key := (of, model)) not in work.remembered:
        query = select(Release.restriction).where(Release.name == model).limit(1)
        work.remembered[key] = work.db.exec(query).first() or {}
    found: dict[str, tuple[str, ...]] = work.remembered[key]
    return found


def change(work: Work, model: str, wanted: Restriction) -> None:
    """Sets a model's restriction. An empty one lifts it."""
    if not (releases := work.db.exec(select(Release).where(Release.name == model)).all()):
        raise UnknownError(f"No release of {model} is published. See `edgefleet release list`.")
    for release in releases:
        release.restriction = {key: tuple(values) for key, values in wanted.items()}
    work.remembered.pop((of, model), None)


def impose(work: Work, model: str, wanted: Restriction) -> None:
    """Restricts a model for a publisher, who may add a restriction but not change one."""
    if not (existing := of(work, model)):
        change(work, model, wanted)
    elif _as_sets(existing) != _as_sets(wanted):
        raise ConflictError(
            f"{model} is restricted otherwise, in every version. "
            f"An admin can change that with `edgefleet release restrict {model}`."
        )


def _as_sets(restriction: Restriction) -> dict[str, set[str]]:
    return {key: set(values) for key, values in restriction.items()}
