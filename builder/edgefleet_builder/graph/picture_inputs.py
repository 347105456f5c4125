"""Makes a DETR compute the inputs that it takes beside its picture.

A picture fills the input, so its mask is all ones. An original size of 1 by 1 gives boxes from 0
to 1, whichever of height and width the export takes first.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgefleet_builder.formats.onnx_file import real_inputs, shape_of

MASK, SIZES = "pixel_mask", "orig_target_sizes"


def has_side_inputs(model: onnx.ModelProto) -> bool:
    ranks = {it.name: len(shape_of(it)) for it in real_inputs(model)}
    others = [rank for name, rank in ranks.items() if (name, rank) not in ((MASK, 3), (SIZES, 2))]
    return others == [4] and len(ranks) > 1


def fill_side_inputs(model: onnx.ModelProto) -> None:
    graph, inputs = model.graph, real_inputs(model)
    (picture,) = (it.name for it in inputs if it.name not in (MASK, SIZES))
    nodes = [helper.make_node("Shape", [picture], [sizes := f"{picture}.sizes"])]
    for side in (it for it in inputs if it.name != picture):
        name, dtype = side.name, helper.tensor_dtype_to_np_dtype(side.type.tensor_type.elem_type)
        # An open size is the picture's: the batch, and for the mask the height and the width.
        stated = shape_of(side) if name == MASK else (shape_of(side)[0], 2)
        picks = [4 + at if size > 0 else (0, 2, 3)[at] for at, size in enumerate(stated)]
        for key, value in (("stated", stated), ("picks", picks)):
            graph.initializer.append(numpy_helper.from_array(np.array(value), f"{name}.{key}"))
        one = numpy_helper.from_array(np.ones(1, dtype))
        nodes += [
            helper.make_node("Concat", [sizes, f"{name}.stated"], [f"{name}.all"], axis=0),
            helper.make_node("Gather", [f"{name}.all", f"{name}.picks"], [f"{name}.shape"]),
            helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=one),
        ]
        graph.input.remove(side)
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
