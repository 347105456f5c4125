import numpy as np
import onnxruntime as ort

from edgefleet_builder.backends.onnx_runtime.graph import simplify
from edgefleet_builder.graph.rewrites import shrink_broadcast_constants
from tests.builder.models import Graph


def test_spelt_out_constants_fuse_with_their_convolution_and_others_stay(tmp_path):
    g, shape = Graph(), (1, 8, 6, 6)
    gain, shift = np.broadcast_to(g.random.uniform(0.5, 2, (2, 1, 8, 1, 1)), (2, *shape))
    x = g.add("Conv", "conv", "x", g.weights(8, 3, 1, 1), np.ones(8))
    x = g.add("Add", "shift", g.add("Mul", "gain", x, gain), -shift)
    g.add("Mul", "y", g.add("Max", "relu", np.zeros(shape), x), g.random.uniform(size=shape))
    model, given = (
        g.model({"x": [1, 3, 6, 6]}, {"y": shape}),
        {"x": g.weights(1, 3, 6, 6).astype("f")},
    )
    wanted = ort.InferenceSession(model.SerializeToString()).run(None, given)

    assert shrink_broadcast_constants(model)
    model = simplify(model, tmp_path)
    assert [node.op_type for node in model.graph.node] == ["Conv", "Relu", "Mul"]
    got = ort.InferenceSession(model.SerializeToString()).run(None, given)
    assert np.allclose(got, wanted, atol=1e-5)
    assert not shrink_broadcast_constants(model)
