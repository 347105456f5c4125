"""Pictures to model inputs. Libraries decode files; one pass in C does the rest."""

from device_targets.preprocess.frames import Frame
from device_targets.preprocess.geometry import Geometry
from device_targets.preprocess.preprocessor import Layout, Picture, Preprocessor, available_kernels
from device_targets.preprocess.spec import ImageSpec

__all__ = [
    "Frame",
    "Geometry",
    "ImageSpec",
    "Layout",
    "Picture",
    "Preprocessor",
    "available_kernels",
]
