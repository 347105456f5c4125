"""Rewriting a graph for a smaller picture, and finding what can be removed from it."""

import numpy as np
import onnxruntime as ort
import pytest

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.shrinking.resizing import largest_stride, resized
from edgefleet_builder.shrinking.structure import Block, find_blocks, fixed_layers, without_blocks
from edgefleet_targets.tasks.decoders import grid_cells
from tests.builder.models import Graph


def run(model, height, width):
    image = np.random.RandomState(0).rand(1, 3, height, width).astype("f")
    return ort.InferenceSession(model.SerializeToString()).run(None, {"image": image})


def exported_detector(height, width):
    """Has its sizes baked in as Ultralytics bakes them: in shapes, anchors and strides."""
    g, x, maps = Graph(), "image", []
    for step in range(5):
        x = g.conv(f"down{step}", x, g.weights(4, 4 if step else 3, 3, 3), strides=[2, 2])
        maps.append(x)
    sizes = g.constant([1, 4, height // 16, width // 16])
    maps[3] = g.add("Add", "merged", maps[3], g.add("Resize", "up", x, "", "", sizes))
    cells = grid_cells((height, width), height * width * 21 // 1024)
    flat = [
        g.add("Reshape", f"flat{it}", maps[it], [1, 4, height * width >> 2 * it + 2])
        for it in (2, 3, 4)
    ]
    x = g.add("Reshape", "pairs", g.add("Concat", "all", *flat, axis=2), [1, 2, 2, len(cells)])
    x = g.add("Add", "placed", x, cells[:, :2].T[None])
    g.add("Mul", "table", x, cells[:, 2][None])
    rows = g.add("Reshape", "rows", maps[2], [1, 2, 2, height // 8, width // 8])
    rows = g.add("Transpose", "last", rows, perm=[0, 1, 3, 4, 2])
    g.add("Add", "grid", rows, np.indices((height // 8, width // 8), "f").transpose(1, 2, 0))
    pooled = g.add("AveragePool", "pool", maps[4], kernel_shape=[height // 32, width // 32])
    g.add("Reshape", "vector", pooled, [1, 4])
    return g.model({"image": [1, 3, height, width]}, dict.fromkeys(("table", "grid", "vector")))


@pytest.mark.parametrize("size", [(64, 64), (64, 160), (128, 96)])
def test_a_resized_graph_answers_as_an_export_at_that_size(size):
    source = exported_detector(160, 160)
    assert largest_stride(source, (160, 160)) == 32
    ours, theirs = run(resized(source, (1, 3, *size)), *size), run(exported_detector(*size), *size)
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_a_dense_layer_over_the_whole_map_is_named():
    g = Graph()
    x = g.add("Reshape", "flat", g.conv("conv", "image", g.weights(4, 3, 3, 3)), [1, 256])
    g.add("Gemm", "logits", x, g.weights(2, 256), np.zeros(2), transB=1)
    with pytest.raises(RefusedError, match="Reshape 'flat' is tied to the picture's size"):
        resized(g.model({"image": [1, 3, 8, 8]}, {"logits": None}), (1, 3, 4, 4))


def branching():
    g = Graph()

    def conv(name, x, inputs=8, **attributes):
        return g.conv(name, x, g.weights(8, inputs, 3, 3), **attributes)

    x = conv("stem", "image", 3)
    x = g.add("Add", "block", x, conv("depthwise", conv("inner", x), 1, group=8))
    x = g.add("Add", "projected", conv("left", x), conv("right", x))
    x = g.add("Add", "tied", conv("sliced", x), other := conv("partner", x))
    x = g.add("Concat", "joined", g.add("Slice", "half", x, [0], [4], [1]), other, axis=1)
    conv("head", g.add("Mul", "scaled", conv("gained", x, 12), np.ones((8, 1, 1))))
    return g.model({"image": [1, 3, 8, 8]}, {"head.relu": None})


def test_layers_keep_their_channels_where_a_constant_or_an_output_counts_them():
    assert fixed_layers(branching()) == ["sliced", "partner", "gained", "head"]


def test_a_block_goes_with_its_weights():
    model = branching()
    assert find_blocks(model) == [Block("block", "stem.relu")]
    smaller = without_blocks(model, find_blocks(model))
    gone = {it.name for it in model.graph.initializer} - {
        it.name for it in smaller.graph.initializer
    }
    assert gone == {"inner.weight", "inner.bias", "depthwise.weight", "depthwise.bias"}
    assert run(smaller, 8, 8)[0].shape == (1, 8, 8, 8)
