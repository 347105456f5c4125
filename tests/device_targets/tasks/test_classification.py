import numpy as np
import pytest

from device_targets.tasks import OutputSpec
from device_targets.tasks.classification import Classification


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
