"""What a plugin imports. A device can import all but the builder's names, which load on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.pipeline_spec import Binding
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.runtimes import LoadRequest, Runtime, RuntimeInfo, Setup, load_adapter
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
    from edgefleet_builder.backends import Backend, Built, Recipe, Simulated
    from edgefleet_builder.backends.lite_rt import LiteBackend
    from edgefleet_builder.backends.onnx_runtime import OnnxBackend
    from edgefleet_builder.errors import RefusedError
    from edgefleet_builder.metrics import Metric, Score, agreement_score
    from edgefleet_builder.tasks import BuildTask, Certainty

__all__ = [
    "Backend",
    "Binding",
    "BuildTask",
    "Built",
    "Candidates",
    "Certainty",
    "Geometry",
    "LiteBackend",
    "LoadRequest",
    "Metric",
    "ModelError",
    "OnnxBackend",
    "OutputSpec",
    "Prediction",
    "Predictions",
    "Quantisation",
    "Recipe",
    "RefusedError",
    "Runtime",
    "RuntimeInfo",
    "Score",
    "Setup",
    "Signals",
    "Simulated",
    "Task",
    "TensorInfo",
    "Tensors",
    "UnavailableError",
    "agreement_score",
    "load_adapter",
    "require_finite",
]

_BUILDER_NAMES = {
    "edgefleet_builder.backends": ("Backend", "Built", "Recipe", "Simulated"),
    "edgefleet_builder.backends.lite_rt": ("LiteBackend",),
    "edgefleet_builder.backends.onnx_runtime": ("OnnxBackend",),
    "edgefleet_builder.errors": ("RefusedError",),
    "edgefleet_builder.metrics": ("Metric", "Score", "agreement_score"),
    "edgefleet_builder.tasks": ("BuildTask", "Certainty"),
}


def __getattr__(name: str) -> Any:
    for module, names in _BUILDER_NAMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'edgefleet.plugins' has no attribute {name!r}")
