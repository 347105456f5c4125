"""An artifact's answers to the user's data, kept so that the server can compare two releases.

The file goes to the server and to no device. It holds no sample: each is known by a short hash.
Only a task with classes or verdicts has one, because an embedding, a tensor or a regression may
give its input away. So may a mask, which is kept only as a sketch of a few cells.
"""

from typing import Annotated

import msgspec

from edgefleet_ota.formats import FORMAT, digest_of
from edgefleet_targets.tasks import Prediction, Predictions, kept_values, mask_sketch

MAX_RECORDED = 1000
MAX_PREDICTIONS = 100

_Answer = Annotated[tuple[Prediction, ...], msgspec.Meta(max_length=MAX_PREDICTIONS)]


class Recorded(msgspec.Struct, frozen=True, array_like=True):
    answer: _Answer
    truth: _Answer | None = None


class RecordedAnswers(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    samples: Annotated[dict[str, Recorded], msgspec.Meta(max_length=MAX_RECORDED)]
    truths_by_name: bool = False  # Class numbers would fit shifted labels just as well.


def sample_key(sample_digest: str) -> str:
    return digest_of(sample_digest.encode())[:10]


def compact(answer: Predictions) -> tuple[Prediction, ...]:
    return tuple(map(_compact, answer[:MAX_PREDICTIONS]))


def _compact(prediction: Prediction) -> Prediction:
    box, points, corners = prediction.box, prediction.keypoints, prediction.corners
    return msgspec.structs.replace(
        prediction,
        score=float(f"{prediction.score:.3g}"),
        box=box and (round(box[0], 1), round(box[1], 1), round(box[2], 1), round(box[3], 1)),
        mask=prediction.mask and mask_sketch(prediction),
        values=prediction.values and kept_values(prediction),
        keypoints=points and tuple((round(x, 1), round(y, 1), round(it, 2)) for x, y, it in points),
        corners=corners and tuple((round(x, 1), round(y, 1)) for x, y in corners),
    )
