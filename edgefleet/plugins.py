"""What a plugin imports. A device can import all but the builder's names, which load on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.runtimes import LoadRequest, Runtime, RuntimeInfo
from edgefleet_targets.tasks import (
    OutputSpec,
    Prediction,
    Predictions,
    Signals,
    Task,
    require_finite,
)
from edgefleet_targets.tasks.decoders import Candidates
from edgefleet_targets.tensors import Quantisation, TensorInfo, Tensors

if TYPE_CHECKING:
    from edgefleet_builder.backends import Backend, Built, Recipe
    from edgefleet_builder.errors import RefusedError
    from edgefleet_builder.metrics import Metric, Score, agreement_score
    from edgefleet_builder.tasks import BuildTask, Certainty

__all__ = [
    "Backend",
    "BuildTask",
    "Built",
    "Candidates",
    "Certainty",
    "Geometry",
    "LoadRequest",
    "Metric",
    "ModelError",
    "OutputSpec",
    "Prediction",
    "Predictions",
    "Quantisation",
    "Recipe",
    "RefusedError",
    "Runtime",
    "RuntimeInfo",
    "Score",
    "Signals",
    "Task",
    "TensorInfo",
    "Tensors",
    "UnavailableError",
    "agreement_score",
    "require_finite",
]

_BUILDER_NAMES = {
    "edgefleet_builder.backends": ("Backend", "Built", "Recipe"),
    "edgefleet_builder.errors": ("RefusedError",),
    "edgefleet_builder.metrics": ("Metric", "Score", "agreement_score"),
    "edgefleet_builder.tasks": ("BuildTask", "Certainty"),
}


def __getattr__(name: str) -> Any:
    for module, names in _BUILDER_NAMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'edgefleet.plugins' has no attribute {name!r}")
