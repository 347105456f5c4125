import numpy as np
import pytest

from edgefleet_builder.metrics import paired_interval
from edgefleet_builder.metrics.boxes import Boxes, mean_average_precision
from edgefleet_builder.metrics.tensors import Cosine
from edgefleet_builder.spec import Budget
from edgefleet_targets.tasks import OutputSpec

TRUTH = np.float32([[0, 0, 100, 100, 0, 1]])


@pytest.mark.parametrize("samples", [100, 800])
def test_the_paired_interval_covers_the_true_drop_about_95_times_in_100(samples):
    draws = np.random.RandomState(0).multinomial(samples, [0.03, 0.02, 0.95], 2000)
    intervals = np.array([paired_interval(worse, better, samples) for worse, better, _ in draws])
    assert 0.93 < np.mean((intervals[:, 0] < 1) & (intervals[:, 1] > 1)) < 0.98


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([[0, 0, 100, 100, 0.9, 1]], 100),
        ([[0, 0, 100, 72, 0.9, 1]], 50),  # It meets five of the ten thresholds from 0.5 to 0.95.
        ([[0, 0, 100, 100, 0.9, 2]], 0),
        ([[300, 300, 400, 400, 0.9, 1], [0, 0, 100, 100, 0.8, 1]], 50),
    ],
)
def test_map_is_cocos(found, expected):
    assert mean_average_precision([np.float32(found)], [TRUTH]) == pytest.approx(expected)


def test_without_labels_boxes_are_judged_by_f1():
    source = np.float32([[0, 0, 100, 100, 0.9, 1], [200, 200, 300, 300, 0.8, 1]])
    metric = Boxes(OutputSpec(decoder="yolox"), Budget(), None)
    assert metric.score([(source, source[:1])]).score == pytest.approx(100 * 2 / 3)


def test_scores_that_vanish_beside_exact_boxes_are_the_whole_error():
    source = np.float32([[0, 0, 600, 600, 0.9, 1]])
    metric = Boxes(OutputSpec(decoder="yolox"), Budget(), [TRUTH])
    assert metric.error([(source, source)]) == 0
    assert metric.error([(source, source * [1, 1, 1, 1, 0, 1])]) == pytest.approx(100)


def test_a_large_output_cannot_hide_a_ruined_one():
    metric, large = Cosine(Budget()), np.full(1000, 500.0)
    seen = [metric.observe({"a": large, "b": np.array([b])}, None) for b in (1.0, 0.1)]
    assert metric.score([seen]).score < 25


def test_two_empty_answers_are_no_agreement():
    metric, weak = Boxes(OutputSpec(decoder="yolox"), Budget(), None), [0, 0, 100, 100, 0.1, 1]
    faint, elsewhere, empty = (
        np.float32([weak]),
        np.float32([[500, 500, 600, 600, 0.1, 1]]),
        np.zeros((0, 6)),
    )
    assert metric.score([(faint, faint)]).score == 100
    assert metric.score([(faint, elsewhere)]).drop == 100
    assert metric.score([(empty, empty)]).agreement == 0
