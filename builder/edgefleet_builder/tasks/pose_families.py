"""The families of pose models that can be recognised, and what their outputs' shapes say."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.keypoint_names import Names, common_names, names_by_class
from edgefleet_builder.source import Source
from edgefleet_builder.tasks.detector_families import (
    LETTERBOXED,
    ULTRALYTICS,
    Family,
    outputs_for_noise,
)
from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.decoders import Size
from edgefleet_targets.tasks.pose import COCO_SIGMAS
from edgefleet_targets.tasks.pose_decoders import MULTIPOSE_COLUMNS, KeypointShape

Shape = tuple[int, ...]

_ON_BLACK = LETTERBOXED | {"anchor": "center", "pad": 0}
MOVENET = Family("MoveNet", "movenet", _ON_BLACK | {"color": "rgb", "range": (0.0, 255.0)})
VITPOSE = Family("ViTPose", "vitpose", _ON_BLACK)
HEATMAPS = Family("a model of heatmaps", "heatmaps", _ON_BLACK)

COCO_SHAPE = len(COCO_SIGMAS), 3
_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_NAMES = ("nose", *(f"{side}_{it}" for it in _PAIRED for side in ("left", "right")))
MOVENET_SHAPES = ((1, *COCO_SHAPE), (6, 3 * COCO_SHAPE[0] + MULTIPOSE_COLUMNS))
HEATMAP_STRIDE, FEWEST_HEATMAPS = 4, 5
LEAST_VALUE, MOST_VALUE = -1, 2  # Of what is meant to lie between 0 and 1.


def declared_family(source: Source) -> Family | None:
    """The family that the model's metadata names, or whose shapes no other model has."""
    if source.ultralytics_task == "pose":
        return ULTRALYTICS
    if source.config.architecture == "VitPoseForPoseEstimation":
        return VITPOSE
    first, *others = source.outputs
    return MOVENET if first.shape[1:] in MOVENET_SHAPES and not others else None


def family_of(source: Source, size: Size) -> Family | None:
    """Heatmaps are told from a segmentation's maps by their values for noise.

    They lie about zero, on both sides. Logits are larger, and probabilities never negative.
    """
    if (declared := declared_family(source)) or [len(it.shape) for it in source.outputs] != [4]:
        return declared
    try:
        (maps,) = outputs_for_noise(source, size).values()
    except ModelError:
        return None
    cells = tuple(side // HEATMAP_STRIDE for side in size)
    fits = cells in (maps.shape[2:], maps.shape[1:3]) and maps.size >= FEWEST_HEATMAPS * np.prod(
        cells
    )
    is_faint = (
        LEAST_VALUE < maps.min() < 0 and np.median(np.abs(maps)) < 0.05 and maps.max() < MOST_VALUE
    )
    return HEATMAPS if fits and is_faint else None


def fitting_outputs(decoder: str | None, shapes: Mapping[str, Shape], size: Size) -> list[str]:
    return [name for name, it in shapes.items() if _keypoints_in(decoder, it, size) is not None]


def keypoint_shape(output: OutputSpec, source: Source, shape: Shape, size: Size) -> KeypointShape:
    """How many keypoints there are, and values for each: by the model, the spec, or else COCO."""
    asked = output.options["keypoints"], output.options["values"]
    if (count := _keypoints_in(output.decoder, shape, size)) is None:
        family = declared_family(source)
        advice = f'Set decoder = "{family.decoder}"' if family else "Check decoder"
        raise ModelError(
            f"The decoder {output.decoder} cannot read an output of {list(shape)}. {advice} under "
            "[output]."
        )
    match (count, 3) if count else source.stated_keypoints:
        case [int(count), int(values)]:
            if any(mine not in (0, own) for mine, own in zip(asked, (count, values), strict=True)):
                raise ModelError(
                    f"It has {count} keypoints of {values} values each. Remove `keypoints` and "
                    "`values` under [output.options]."
                )
            return count, values
    return asked[0] or COCO_SHAPE[0], asked[1] or COCO_SHAPE[1]


def keypoint_names(output: OutputSpec, source: Source, count: int) -> Names:
    """The names that the model states, or that its family has."""
    if (output.decoder, count) == (MOVENET.decoder, len(COCO_NAMES)):
        return COCO_NAMES
    return common_names(names_by_class(source.keypoint_names, ["0"]), count)


def contradiction(decoder: str | None, tables: Sequence[NDArray[Any]]) -> str | None:
    """Why the outputs are not what the decoder takes them for. Scores are checked later."""
    low, high = min(it.min() for it in tables), max(it.max() for it in tables)
    if decoder == "yolov8" or LEAST_VALUE <= low <= high <= MOST_VALUE:
        return None
    return (
        f"its values run from {low:.3g} to {high:.3g}, and should lie between about 0 and 1. "
        "Check [input], and that the export gives neither logits nor pixels."
    )


def _keypoints_in(decoder: str | None, shape: Shape, size: Size) -> int | None:
    """Their number, or 0 if the shape does not show it. None if the decoder cannot read it."""
    match decoder, shape:
        case "yolov8", (1, _, _):
            return 0
        case "movenet", (1, 1, int(count), 3):
            return count
        case "movenet", (1, _, int(columns)) if columns % 3 == 2 and columns > MULTIPOSE_COLUMNS:
            return (columns - MULTIPOSE_COLUMNS) // 3
        case "heatmaps" | "vitpose", (1, int(first), int(second), int(third)):
            forms = ((first, second, third), (third, first, second))
            return next((n for n, high, wide in forms if high * size[1] == wide * size[0]), None)
    return None
