"""Pictures to model inputs. Libraries decode files; one pass in C does the rest."""

from edgefleet_targets.pipeline_spec import ImageSpec, Layout
from edgefleet_targets.preprocess.frames import Frame
from edgefleet_targets.preprocess.geometry import Geometry
from edgefleet_targets.preprocess.preprocessor import Picture, Preprocessor, available_kernels

__all__ = [
    "Frame",
    "Geometry",
    "ImageSpec",
    "Layout",
    "Picture",
    "Preprocessor",
    "available_kernels",
]
