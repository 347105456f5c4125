"""A convolutional backbone before a transformer that INT8 ruins, as in a DETR."""

import numpy as np
import pytest

from edgefleet_builder import build
from tests.builder.models import SIDE, Graph, classifier_project


def backbone_and_attention():
    """One unused channel of the values dwarfs the others."""
    g = Graph()
    x = g.conv("conv1", "image", g.weights(24, 3, 3, 3), strides=[4, 4])
    x = g.add("Reshape", "flat", g.conv("conv2", x, g.weights(32, 24, 3, 3)), [1, 32, -1])
    tokens = g.add("Transpose", "tokens", x, perm=[0, 2, 1])
    query, key, value = (g.add("MatMul", it, tokens, g.weights(32, 32)) for it in "qkv")
    alike = g.add("MatMul", "alike", query, g.add("Transpose", "keys", key, perm=[0, 2, 1]))
    value = g.add("Add", "v.bias", value, 3000 * np.eye(32)[0])
    mixed = g.add("MatMul", "mixed", g.add("Softmax", "shares", alike), value)
    last = g.add("MatMul", "o", mixed, g.weights(32, 32) * (1 - np.eye(32)[0])[:, None])
    pooled = g.add("ReduceMean", "pooled", last, axes=[1], keepdims=0)
    g.add("Add", "vector", pooled, np.full(32, 0.1))
    return g.model({"image": [1, 3, SIDE, SIDE]}, {"vector": [1, 32]})


@pytest.mark.slow
def test_the_whole_transformer_stays_in_float_and_the_backbone_does_not(tmp_path):
    spec = classifier_project(tmp_path, backbone_and_attention(), task="embedding", labels=None)
    (artifact,) = build(spec, ["x86-cpu"], tmp_path / "out").artifacts
    assert (artifact.status, [it.precision for it in artifact.trials]) == (
        "passed",
        ["int8", "mixed"],
    )
    assert {it.name.split("/")[0] for it in artifact.float_layers} == set("qkvo")
