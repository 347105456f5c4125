"""The common ways to prepare a picture, and the lines of a spec that change one into another."""

from itertools import product
from typing import Any

import msgspec

from edgefleet_builder.job import Job
from edgefleet_common.units import as_toml
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.sound.spec import AudioSpec

Settings = ImageSpec | AudioSpec

NO_NORMALISATION = {"mean": (0.0,), "std": (1.0,)}
SCALINGS: tuple[dict[str, Any], ...] = (  # Means and deviations are for red, green and blue.
    {"range": (0.0, 1.0), **NO_NORMALISATION},
    {"range": (0.0, 255.0), **NO_NORMALISATION},
    {"range": (-1.0, 1.0), **NO_NORMALISATION},
    {"range": (0.0, 1.0), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    {"range": (0.0, 255.0), "mean": (123.68, 116.779, 103.939), "std": (1.0,)},  # Caffe's.
)
RESIZES: tuple[dict[str, Any], ...] = (
    {"resize": "stretch"},
    {"resize": "crop", "crop_fraction": 0.875},
    {"resize": "letterbox", "anchor": "center"},
    {"resize": "letterbox", "anchor": "top-left"},
)


def usual_settings(image: ImageSpec) -> list[ImageSpec]:
    """Returns `image`, and its variants with each colour order and each common scaling."""
    colours = ("gray",) if image.color == "gray" else ("rgb", "bgr")
    own: list[dict[str, Any]] = [{}, {"range": (0.0, 1.0)}, {"range": (0.0, 255.0)}]
    found = [msgspec.structs.replace(image, color=c, **keys) for keys, c in product(own, colours)]
    for scaling, colour in product(SCALINGS, colours):
        if len(scaling["mean"]) <= image.channels:
            ordered = {
                key: scaling[key][:: -1 if colour == "bgr" else 1] for key in NO_NORMALISATION
            }
            found.append(msgspec.structs.replace(image, color=colour, **scaling | ordered))
    return list(dict.fromkeys(found))


def usual_resizes(image: ImageSpec) -> list[ImageSpec]:
    """Returns `image`, followed by its variants with each other common kind of resize."""
    return list(dict.fromkeys([image, *(msgspec.structs.replace(image, **it) for it in RESIZES)]))


def pipeline_with(job: Job, settings: Settings | None) -> Pipeline:
    """Returns the source model's pipeline, with its pictures or its sound prepared so."""
    table: dict[str, Any] = {"audio" if isinstance(settings, AudioSpec) else "image": settings}
    spec = msgspec.structs.replace(job.reference.spec, **table)
    return job.pipeline(spec, job.source.runtime)


def changed_keys(old: Settings, new: Settings) -> dict[str, Any]:
    values = msgspec.structs.asdict(new).items()
    return {key: value for key, value in values if value != getattr(old, key)}


def changed_lines(old: Settings | None, new: Settings | None) -> list[str]:
    """Returns the lines to write in a spec to change `old` into `new`."""
    keys = changed_keys(old, new) if old and new else {}
    return [f"{key} = {as_toml(value)}" for key, value in keys.items()]
