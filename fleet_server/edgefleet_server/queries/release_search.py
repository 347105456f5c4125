"""Lists releases."""

from collections.abc import Sequence

from sqlmodel import col, select

from edgefleet_server.fleet import Work
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.registry import Release
from edgefleet_server.store.tables.rollouts import Rollout

_NEWEST_FIRST = col(Release.published).desc()


def by_name(work: Work) -> Results[Release]:
    return Results(work.db, select(Release).order_by(Release.name, _NEWEST_FIRST))


def newest_first(work: Work, model: str) -> Results[Release]:
    """Finds the releases of a model, or of every model if its name is empty."""
    query = select(Release).order_by(_NEWEST_FIRST)
    return Results(work.db, query.where(Release.name == model) if model else query)


def installable(work: Work) -> Sequence[tuple[str, str]]:
    """Returns the name and version of each release that devices can be given, newest first."""
    query = select(Release.name, Release.version).filter_by(withdrawn=None, collected=None)
    return work.db.exec(query.order_by(_NEWEST_FIRST)).all()


def model_names(work: Work) -> Sequence[str]:
    return work.db.exec(select(Release.name).distinct().order_by(Release.name)).all()


def any_is_published(work: Work) -> bool:
    return work.db.exec(select(Release.name).limit(1)).first() is not None


def other_versions(work: Work, name: str, version: str) -> Sequence[str]:
    query = select(Release.version).where(Release.name == name, Release.version != version)
    return work.db.exec(query.order_by(_NEWEST_FIRST)).all()


def version_to_compare(work: Work, release: Release, chosen: str) -> str | None:
    """Returns the chosen version, or else the latest earlier one that has been rolled out."""
    others = select(Release.version).filter_by(name=release.name, collected=None)
    if chosen:
        others = others.where(Release.version == chosen)
    else:
        used = select(Rollout.version).filter_by(model=release.name, reverting=False)
        others = others.where(Release.published < release.published)
        others = others.order_by(col(Release.version).in_(used).desc(), _NEWEST_FIRST)
    return work.db.exec(others.limit(1)).first()
