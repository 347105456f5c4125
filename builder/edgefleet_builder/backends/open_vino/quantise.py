"""Quantises an OpenVINO model to INT8 with NNCF, using the builder's ranges.

NNCF places the quantisers and rounds the weights. The ranges were measured once for all targets,
whereas NNCF would calibrate again for each recipe.
"""

import contextlib
import io
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import nncf
import numpy as np
from openvino import opset13

from edgefleet_builder.backends.open_vino.files import origins
from edgefleet_builder.errors import refuse_on_error
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.ranges import Range, Statistics
from edgefleet_builder.job import Job

SAMPLES = 4  # NNCF's own ranges remain only on tensors that the ONNX graph does not have.
LEAST_WIDTH = 1e-6


def quantise(
    job: Job,
    model: Any,
    layers: Sequence[Layer],
    ranges: Mapping[str, Range],
    statistics: Mapping[str, Statistics],
    *,
    seven_bits: bool,
) -> Any:
    """Returns the model with the given layers quantised."""
    nncf.set_log_level(logging.ERROR)
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if seven_bits else nncf.OverflowFix.DISABLE,
        disable_bias_correction=True,
    )
    samples = job.search_samples[:SAMPLES]
    # NNCF draws its progress on standard output, which belongs to the build's result.
    with (
        refuse_on_error("NNCF cannot quantise the model"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        model = nncf.quantize(
            model,
            nncf.Dataset(samples, job.static_inputs),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(samples),
            ignored_scope=nncf.IgnoredScope(names=_float_nodes(model, layers), validate=False),
            advanced_parameters=advanced,
        )
    _set_ranges(model, ranges, statistics)
    return model


def _float_nodes(model: Any, layers: Sequence[Layer]) -> list[str]:
    quantised = {
        name
        for layer in layers
        for op in (layer.core, *(layer.others if "Conv" in layer.core.kind else ()))
        for name in op.outputs
    }
    return [
        node.get_friendly_name()
        for node, tensor in origins(model)
        if tensor not in quantised and node.get_type_name() not in ("Constant", "Parameter")
    ]


def _set_ranges(model: Any, ranges: Mapping[str, Range], seen: Mapping[str, Statistics]) -> None:
    """Replaces NNCF's ranges with the builder's.

    Quantisers to which NNCF gave one range, such as those before a Concat, still share one.
    """
    groups = defaultdict(list)
    for node in model.get_ordered_ops():
        if node.get_type_name() == "FakeQuantize":
            ends = [node.input_value(port).get_node().get_data() for port in (1, 2)]
            groups[tuple(end.tobytes() for end in ends)].append(node)
    for nodes in groups.values():
        found = [_range_for(node, ranges, seen) for node in nodes]
        known = [ends for ends in found if ends is not None]
        if len(known) == len(nodes):
            lows, highs = zip(*known, strict=True)
            for node in nodes:
                _set_range(node, np.min(lows, axis=0), np.max(highs, axis=0))


def _range_for(
    node: Any, ranges: Mapping[str, Range], seen: Mapping[str, Statistics]
) -> tuple[Any, Any] | None:
    names = sorted(node.input_value(0).get_names() & ranges.keys())
    if not names:
        return None
    channels = int(np.prod(node.input_value(1).get_shape()))
    low, high = (np.full(channels, end) for end in ranges[names[0]])
    statistics = seen[names[0]]
    if channels > 1 and np.size(statistics.channel_lows) == channels:  # Before a depthwise layer.
        return statistics.channel_lows, statistics.channel_highs
    return low, high


def _set_range(node: Any, low: Any, high: Any) -> None:
    """Sets one quantiser's range, shifted so that zero falls on a level."""
    steps = node.get_attributes()["levels"] - 1
    scale = np.maximum(high - low, LEAST_WIDTH) / steps
    low = np.rint(low / scale) * scale
    shape = tuple(node.input_value(1).get_shape())
    for ports, end in (((1, 3), low), ((2, 4), low + steps * scale)):
        constant = opset13.constant(end.astype(np.float32).reshape(shape))
        for port in ports:
            node.input(port).replace_source_output(constant.output(0))
