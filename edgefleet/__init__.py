"""Edgefleet's public Python API. Each name is imported on first use, with the extra it needs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgefleet.agent_release import pack_agent
    from edgefleet.client import Client
    from edgefleet.exchange.oci import pull_release, push_release
    from edgefleet.exchange.sbom import release_sbom
    from edgefleet.exchange.triton import export_triton
    from edgefleet.pipeline import Pipeline
    from edgefleet.samples.building import build, compare_releases
    from edgefleet.samples.exporting import export_samples
    from edgefleet.samples.importing import import_labels
    from edgefleet.samples.sites import compare_sites
    from edgefleet_common.errors import EdgefleetError, InputError
    from edgefleet_targets.preprocess import Preprocessor

__all__ = [
    "Client",
    "EdgefleetError",
    "InputError",
    "Pipeline",
    "Preprocessor",
    "build",
    "compare_releases",
    "compare_sites",
    "export_samples",
    "export_triton",
    "import_labels",
    "pack_agent",
    "pull_release",
    "push_release",
    "release_sbom",
]

_HOMES = {
    "Client": "edgefleet.client",
    "EdgefleetError": "edgefleet_common.errors",
    "InputError": "edgefleet_common.errors",
    "Pipeline": "edgefleet.pipeline",
    "Preprocessor": "edgefleet_targets.preprocess",
    "build": "edgefleet.samples.building",
    "compare_releases": "edgefleet.samples.building",
    "compare_sites": "edgefleet.samples.sites",
    "export_samples": "edgefleet.samples.exporting",
    "export_triton": "edgefleet.exchange.triton",
    "import_labels": "edgefleet.samples.importing",
    "pack_agent": "edgefleet.agent_release",
    "pull_release": "edgefleet.exchange.oci",
    "push_release": "edgefleet.exchange.oci",
    "release_sbom": "edgefleet.exchange.sbom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgefleet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
