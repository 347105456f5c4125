import numpy as np
import pytest

from edgefleet_targets.tasks import OutputSpec, Prediction, Signals, Tuning
from edgefleet_targets.tasks.classification import Classification


def decode(scores, labels="abc", **spec):
    return Classification(OutputSpec(**spec), list(labels)).decode({"y": np.array([scores])}, None)


def test_logits_become_probabilities_best_first():
    found = decode([1000, 1000 + np.log(3), 0], top_k=2)
    assert [(p.index, p.label, p.score) for p in found] == [(1, "b", 0.75), (0, "a", 0.25)]


@pytest.mark.parametrize(("score", "softmax"), [(0.75, False), (np.log(3), True)])
def test_a_single_score_is_that_of_the_second_class(score, softmax):
    assert [(p.label, p.score) for p in decode([score], "ab", softmax=softmax)] == [
        ("b", 0.75),
        ("a", 0.25),
    ]


def test_a_near_tie_may_change_order_but_a_sure_answer_may_not():
    distance = Classification(OutputSpec(), []).distance
    assert distance(decode([2, 2.02, 0]), decode([2.02, 2, 0])) < 0.02
    assert distance(decode([6, 0, 0]), decode([0, 6, 0])) > 0.9


MULTI = Classification(OutputSpec(multi_label=True, score_threshold=0.5), [])


def sets(scores, labels="abc"):
    return decode(scores, labels, multi_label=True, softmax=False, score_threshold=0.5)


def test_independent_logits_each_get_a_sigmoid():
    found = decode([np.log(3), -1000, 1000], multi_label=True)
    assert [(p.label, p.score) for p in found] == [("c", 1), ("a", 0.75), ("b", 0)]


def test_label_sets_agree_by_name_and_two_empty_ones_are_no_evidence():
    both, nothing = sets([0.9, 0.8, 0.1]), sets([0.1, 0.2, 0.3])
    assert MULTI.agreement(both, sets([0.1, 0.6, 0.7], "cba")) == 1
    assert MULTI.agreement([Prediction(0, "a", 1.0)], both) == pytest.approx(2 / 3)
    assert (MULTI.agreement([], both), MULTI.agreement([], nothing)) == (0, None)
    assert MULTI.paired_labels(both, sets([0.9, 0.8, 0.1], "bca")) == [("a", "b"), ("b", "c")]
    assert (MULTI.signals(both), MULTI.signals(nothing)) == (Signals((0, 0.9), 2), Signals(None, 0))


def test_noise_in_scores_near_zero_is_no_distance():
    assert MULTI.distance(sets([0.004, 0, 0]), sets([0, 0.004, 0])) < 0.01
    assert MULTI.distance(sets([0.9, 0, 0]), sets([0, 0.9, 0])) == 1


def test_class_thresholds_go_before_top_k():
    task = Classification(OutputSpec(softmax=False, top_k=2), "abcd")

    def listed(**tuning):
        found = task.decode_tuned(
            {"scores": np.array([0.5, 0.3, 0.15, 0.05])}, None, Tuning(**tuning)
        )
        return "".join(it.label for it in found)

    assert listed(class_thresholds={"a": 0.9}, top_k=1) == "b"
    assert listed(class_thresholds={"a": 0.9}) == "bc"
    assert listed(class_thresholds={"d": 0.01}, score_threshold=0.4) == "ad"
