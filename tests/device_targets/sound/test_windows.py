import numpy as np
import pytest
from scipy.special import expit, softmax

from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.sound.windows import combined, sliding, window_at, window_starts
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.classification import Classification
from edgefleet_targets.tensors import TensorInfo

LOGITS = np.array([[9, 0, -2], [-1, 2, 1], [-1, 3, 1]], "f")


@pytest.mark.parametrize("count", [3, 10, 11, 14, 57])
@pytest.mark.parametrize("piece", [1, 7, 100])
@pytest.mark.parametrize("step", [4, 10, 13])
def test_a_stream_has_the_windows_of_a_clip(count, piece, step):
    samples = np.arange(1, count + 1, dtype="f")
    of_clip = [window_at(samples, it, 10).tolist() for it in window_starts(count, 10, step)]
    slid = list(sliding(np.split(samples, range(piece, count, piece)), 10, step))
    assert [it.tolist() for _, it in slid] == of_clip
    assert all(end == it.max() for end, it in slid)
    assert step > 10 or set(samples) <= set(np.ravel(of_clip))


@pytest.mark.parametrize(
    ("output", "how", "given", "wanted"),
    [
        ({}, "auto", LOGITS, softmax(LOGITS, 1).mean(0)),
        ({"softmax": False}, "auto", softmax(LOGITS, 1), softmax(LOGITS, 1).mean(0)),
        ({}, "max", LOGITS, softmax(LOGITS, 1).max(0) / softmax(LOGITS, 1).max(0).sum()),
        ({"multi_label": True}, "auto", LOGITS, expit(LOGITS).max(0)),
        ({"multi_label": True}, "mean", LOGITS, expit(LOGITS).mean(0)),
        ({"multi_label": True}, "auto", 100 * LOGITS, [1, 1, 1]),
        ({}, "auto", LOGITS[:, :1], [expit(-LOGITS[:, 0]).mean(), expit(LOGITS[:, 0]).mean()]),
    ],
)
def test_windows_are_combined_as_probabilities(output, how, given, wanted):
    spec = PipelineSpec(
        task="classification",
        inputs=(),
        outputs=(TensorInfo("scores", (1, given.shape[1]), "float32"),),
        audio=AudioSpec(sample_rate=8000, length=8000, combine=how),
        output=OutputSpec(**output),
    )
    outputs = combined(spec, ({"scores": it[None]} for it in given))
    assert Classification(spec.output, ()).probabilities(outputs) == pytest.approx(wanted, abs=1e-6)
