"""The classes that a sample of a model can be given."""

from contextlib import suppress

from sqlmodel import col, select

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.manifest import Manifest
from edgefleet_server.fleet import Work
from edgefleet_server.registry import releases
from edgefleet_server.store.tables.registry import Release


def of_model(work: Work, model: str) -> list[str]:
    """Lists those of the newest release that is not withdrawn. It may download, so only read."""
    query = select(Release.version).filter_by(name=model, withdrawn=None, collected=None)
    version = work.db.exec(query.order_by(col(Release.published).desc()).limit(1)).first()
    for artifact in releases.artifacts_of(work, model, version)[:1] if version else ():
        with suppress(EdgefleetError, FileNotFoundError):  # A class can still be typed.
            manifest = releases.read_manifest(work, artifact.manifest)
            if isinstance(manifest, Manifest) and manifest.labels:
                names = work.blobs.path(manifest.labels.sha256).read_bytes()
                return names.decode(errors="replace").splitlines()
    return []
