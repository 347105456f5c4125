"""What a broken device might do to an artifact."""

import msgspec
import numpy as np
import pytest

from edgefleet_common.errors import ModelError
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_targets.pipeline import Pipeline

FAULTS = ("swapped", "shifted", "constant", "nan")


def altered(artifact, fault):
    pipeline, _ = artifact.open(on_cpu=True)
    spec, honest, first, random = pipeline.spec, pipeline.outputs, {}, np.random.RandomState(0)
    labels = artifact.labels()
    if fault == "swapped":
        colour = "rgb" if spec.image.color == "bgr" else "bgr"
        spec = msgspec.structs.replace(
            spec, image=msgspec.structs.replace(spec.image, color=colour)
        )
        return Pipeline(spec, labels, pipeline.runtime)
    if fault == "shifted" and labels:
        return Pipeline(spec, labels[1:] + labels[:1], pipeline.runtime)
    change = {
        "shifted": lambda name, value: np.roll(value, 1, axis=-1),
        "constant": first.setdefault,
        "nan": lambda name, value: value * np.nan,
        # Twice the rounding error of FP16.
        "noise": lambda name, value: value * random.uniform(0.999, 1.001, value.shape),
    }[fault]
    pipeline.outputs = lambda given, *_: {n: change(n, v) for n, v in honest(given).items()}
    return pipeline


def check_faults(artifact, faults):
    known = artifact.manifest.known_answers
    check_known_answers(known, altered(artifact, "noise"), artifact.release)
    for fault in faults:
        with pytest.raises(ModelError if fault == "nan" else WrongAnswersError):
            check_known_answers(known, altered(artifact, fault), artifact.release)


def _swap_sides(points):
    return [points[0], *(points[at + 1 if at % 2 else at - 1] for at in range(1, len(points)))]


def _quarter_turn(points):
    centre = np.mean(points, axis=0)
    return ((points - centre) @ [[0, 1], [-1, 0]] + centre).tolist()


MISREADINGS = {
    "keypoints": [
        ("keypoints", _swap_sides),
        ("keypoints", lambda points: [(y, x, score) for x, y, score in points]),
    ],
    "corners": [("corners", _quarter_turn)],
}


def misreading(artifact, fault):
    """A pipeline whose model gives the right outputs, and whose decoder moves their points."""
    (field, change), (pipeline, _) = fault, artifact.open(on_cpu=True)
    honest = pipeline.task.decode
    pipeline.task.decode = lambda *given: [
        msgspec.structs.replace(it, **{field: change(getattr(it, field))}) for it in honest(*given)
    ]
    return pipeline


def check_misreadings(artifact, faults):
    known = artifact.manifest.known_answers
    check_known_answers(known, artifact.open(on_cpu=True)[0], artifact.release)
    for fault in faults:
        with pytest.raises(WrongAnswersError):
            check_known_answers(known, misreading(artifact, fault), artifact.release)
