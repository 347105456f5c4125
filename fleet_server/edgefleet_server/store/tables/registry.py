"""Releases, their artifacts and their files."""

from sqlmodel import Field

from edgefleet_ota.build_figures import BuildFigures
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.comparison.sites import FieldScores
from edgefleet_ota.manifest import Scores
from edgefleet_server.store.columns import Table, document, large
from edgefleet_targets.profiles import Target


class Release(Table, table=True):
    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    published: float
    withdrawn: float | None = None
    collected: float | None = None
    exported_until: float = 0  # When its last bundle expires.
    # Its model's, so the same in every version. See `registry.restrictions`.
    restriction: dict[str, tuple[str, ...]] = document(dict[str, tuple[str, ...]], default={})


class Artifact(Table, table=True):
    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    target: str = Field(primary_key=True)
    manifest: str  # Its hash.
    profile: Target = document(Target)
    requires: tuple[str, ...] = document(tuple[str, ...])
    precision: str
    scores: Scores = document(Scores)
    size: int = large()  # Of the model files.
    # Whether its known answers are free of the user's samples. 0.1.0 did not say.
    synthetic: bool | None = None
    figures: BuildFigures | None = document(BuildFigures, default=None)


class BuilderComparison(Table, table=True):
    """What the builder found by running a release beside an earlier one, on the user's data."""

    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    old: str = Field(primary_key=True)
    found: Comparison = document(Comparison)


class FieldComparison(Table, table=True):
    """What an operator's machine found by running both on the samples from the field."""

    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    old: str = Field(primary_key=True)
    found: FieldScores = document(FieldScores)


class ModelFile(Table, table=True):
    """A file that a release needs, its manifests included."""

    sha256: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    tensor_map: str | None = None


class Upload(Table, table=True):
    """A file that a publisher has uploaded or asked about, and may be about to publish."""

    sha256: str = Field(primary_key=True)
    offered: float


class Delta(Table, table=True):
    result: str = Field(primary_key=True)
    base: str = Field(primary_key=True)  # Empty for the result compressed on its own.
    sha256: str = Field(index=True)
    size: int = large()


class Permit(Table, table=True):
    """An artifact that a device has been ordered to run, now or earlier, online or by bundle."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    model: str = Field(primary_key=True)
    version: str = Field(primary_key=True)
    manifest: str = Field(primary_key=True)  # Its hash.
