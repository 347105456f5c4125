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
    from edgefleet_builder import build
    from edgefleet_builder.comparison.releases import compare_releases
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
    "export_triton",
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
    "build": "edgefleet_builder",
    "compare_releases": "edgefleet_builder.comparison.releases",
    "export_triton": "edgefleet.exchange.triton",
    "pack_agent": "edgefleet.agent_release",
    "pull_release": "edgefleet.exchange.oci",
    "push_release": "edgefleet.exchange.oci",
    "release_sbom": "edgefleet.exchange.sbom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgefleet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
