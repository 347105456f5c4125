"""Masks of the upright original: one for each class, or with a box for each object."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from edgefleet_targets.tasks import OutputSpec, Task

# The decoders. The first are for scores with the classes' axis first or last, and for best classes.
SEMANTIC, INSTANCE = ("nchw", "nhwc", "classes"), "yolov8"
BACKGROUND = re.compile(  # The usual names of the class that stands for nothing.
    r"0|(label|class)[ _]?0|[_ ]*(back[_ ]?ground|bg|unlabell?ed|void|none)_*", re.IGNORECASE
)


class Segmentation(Task):
    """Makes the kind of segmentation that the spec's decoder names."""

    has_classes = True
    # The class that stands for nothing, or -1. The builder finds it by its name.
    default_options: ClassVar[Mapping[str, Any]] = {"background": -1}

    def __new__(cls, spec: OutputSpec | None = None, labels: Sequence[str] = ()) -> "Segmentation":
        if cls is not Segmentation:
            return super().__new__(cls)
        from edgefleet_targets.tasks.segmentation.instances import Instances
        from edgefleet_targets.tasks.segmentation.semantic import Semantic

        return super().__new__(Instances if spec and spec.decoder == INSTANCE else Semantic)
