"""What a plugin imports. A device can import all but the builder's names, which load on use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.runtimes import LoadRequest, Runtime, RuntimeInfo
from edgefleet_targets.tasks.decoders import Candidates
from edgefleet_targets.tensors import Quantisation, TensorInfo, Tensors

if TYPE_CHECKING:
    from edgefleet_builder.backends import Backend, Built, Recipe
    from edgefleet_builder.errors import RefusedError

__all__ = [
    "Backend",
    "Built",
    "Candidates",
    "LoadRequest",
    "ModelError",
    "Quantisation",
    "Recipe",
    "RefusedError",
    "Runtime",
    "RuntimeInfo",
    "TensorInfo",
    "Tensors",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'edgefleet.plugins' has no attribute {name!r}")
    return getattr(import_module(f"builder.{'errors' if 'Error' in name else 'backends'}"), name)
