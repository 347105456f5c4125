"""What a model's answers mean, for those who read and write its samples' labels."""

from typing import Any

import msgspec
from pydantic import BaseModel
from sqlmodel import col, select

from edgefleet_ota.manifest import Manifest
from edgefleet_server.errors import UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.registry import comparisons, releases
from edgefleet_server.store.tables.registry import Release


class TaskView(BaseModel):
    version: str
    task: str
    input_kind: str
    output: dict[str, Any]
    classes: list[str]


def newest(work: Work, model: str) -> TaskView:
    """Describes the newest release, and a withdrawn one only if there is no other."""
    query = select(Release.version).filter_by(name=model, collected=None)
    order = col(Release.withdrawn).is_not(None), col(Release.published).desc()
    for version in work.db.exec(query.order_by(*order).limit(1)):
        first = releases.artifacts_of(work, model, version)[0]
        if isinstance(manifest := releases.read_manifest(work, first.manifest), Manifest):
            return TaskView(
                version=version,
                task=manifest.pipeline.task,
                input_kind=manifest.pipeline.input_kind,
                output=msgspec.to_builtins(manifest.pipeline.output),
                classes=list(comparisons.labels_of(work, model, version)),
            )
    raise UnknownError(f"There is no model {model!r}. See `edgefleet release list`.")
