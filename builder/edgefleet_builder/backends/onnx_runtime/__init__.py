"""The back end that writes ONNX artifacts: INT8 for CPUs and TensorRT, and FP16 for GPUs."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import onnx

from edgefleet_builder.backends import Backend, Built, Recipe, changes_numbers
from edgefleet_builder.backends.as_is import AsIs
from edgefleet_builder.backends.onnx_runtime import dynamic, fp16, qdq, swish
from edgefleet_builder.backends.onnx_runtime.channels import Channels, scale_float_inputs
from edgefleet_builder.backends.onnx_runtime.graph import FloatGraph, float_graph
from edgefleet_builder.backends.onnx_runtime.packing import pack_weights
from edgefleet_builder.backends.onnx_runtime.weights import (
    graph_to_quantise,
    prepare_packing,
    prepare_weights,
    recipe_options_for,
    unshare_weights,
)
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.graph.layers import Layer
from edgefleet_builder.graph.portable import make_portable
from edgefleet_builder.graph.weights import LEVELS
from edgefleet_builder.job import Job
from edgefleet_common.errors import InputError
from edgefleet_targets.profiles import Target, builtin_targets
from edgefleet_targets.runtimes.onnx_runtime import AVOID_SATURATION

LEAST_TRANSFORMER = 0.2  # Of the weights.


def open_backend(job: Job, target: Target) -> Backend:
    require_onnx(job)
    if not changes_numbers(job, target):
        return AsIs(job, target)
    if target.processor == "cpu" and dynamic.is_transformer(float_graph(job)):
        return TransformerBackend(job, target)
    return OnnxBackend(job, target)


def require_onnx(job: Job) -> None:
    if job.source.format != "onnx":
        raise RefusedError(
            "This target needs an ONNX source. A TFLite one suits cpu, arm-litert and ethos-u65."
        )


class OnnxBackend(Backend):
    def __init__(self, job: Job, target: Target) -> None:
        super().__init__(job, target)
        self._activations = target.build.get("activations", "int8")
        self._fuses_swish = bool(target.build.get("fuse_swish")) and target.processor == "cpu"
        if self._activations not in qdq.ACTIVATIONS:
            raise InputError(f"In {target.name}, activations must be one of {qdq.ACTIVATIONS}.")

    @property
    def layers(self) -> Sequence[Layer]:
        """Empty if none can be calibrated, as after an operator whose types are not known."""
        graph = float_graph(self.job)
        is_typed = any(all(map(graph.is_float, it.core.outputs)) for it in graph.layers)
        return graph.layers if is_typed else ()

    @property
    def transformer_layers(self) -> Sequence[str]:
        graph = float_graph(self.job)
        if dynamic.is_transformer(graph) or not dynamic.is_transformer(graph, LEAST_TRANSFORMER):
            return ()
        return [layer.name for layer in self.layers if layer.core.kind in dynamic.PRODUCTS]

    @property
    def recipe_options(self) -> Sequence[str]:
        return recipe_options_for(self.job)

    @property
    def savings(self) -> Sequence[str]:
        if self.target.processor != "cpu":
            return ()
        return ("pack_floats", *["seven_bits"] * (AVOID_SATURATION in _session(self.target)))

    @property
    def forecast_backend(self) -> Backend:
        """The shared CPU back end if possible: signed and unsigned activations round alike."""
        if self._activations == "symmetric":
            return self
        return shared_cpu_backend(self.job, fuse_swish=self._fuses_swish)

    def write(self, recipe: Recipe, folder: Path) -> Built:
        graph = graph_to_quantise(self.job, recipe.equalise)
        model = graph.load(one_sample=self.target.limits.static_shapes)
        model = make_portable(model, self.target.limits)
        if recipe.precision == "fp16":
            return self._write_fp16(model, folder)
        if recipe.quantises:
            prepare_packing(model, graph, recipe)
            model = self._quantise(model, graph, recipe)
        if recipe.pack_floats:
            pack_weights(model, recipe.float_layers)
        target = self.target if recipe.quantises else _without_int8(self.target)
        if recipe.seven_bits:
            target = _with_fastest_kernels(target)
        return _save(model, target, folder / "model.onnx")

    def _quantise(
        self, model: onnx.ModelProto, graph: FloatGraph, recipe: Recipe
    ) -> onnx.ModelProto:
        if not (layers := recipe.quantised(graph.layers)):
            return model
        ranges = dict(graph.ranges(recipe.calibration))
        if self.target.processor == "cpu" and not recipe.seven_bits:
            unshare_weights(model, layers)
        narrow = qdq.saturating(model) if recipe.seven_bits else set()
        for levels, is_narrow in ((LEVELS, False), (qdq.NARROW_LEVELS, True)):
            some = [it for it in layers if (it.name in narrow) == is_narrow]
            prepare_weights(
                model, graph, some, ranges, correct_bias=recipe.correct_bias, levels=levels
            )
        channels = Channels(model, graph, ranges)
        fused = swish.spread(channels, layers) if self._fuses_swish else {}
        if self._fuses_swish or self._activations == "symmetric":
            layers = scale_float_inputs(channels, layers, symmetric=not self._fuses_swish)
            prepare_weights(model, graph, layers, ranges, correct_bias=False)  # For new scales.
        model = qdq.quantise(model, layers, ranges, self._activations, narrow)
        swish.fuse(model, fused)
        qdq.drop_unused_constants(model.graph)
        return model

    def _write_fp16(self, model: onnx.ModelProto, folder: Path) -> Built:
        graph = float_graph(self.job)
        ops, overflowing = fp16.choose_ops(graph)
        built = _save(fp16.convert(model, ops), _without_int8(self.target), folder / "model.onnx")
        unoptimised = msgspec.structs.replace(
            self.target, stand_in_options={"optimise_graph": False}
        )
        twin = _save(fp16.emulate(graph.load(), graph, ops), unoptimised, folder / "twin.onnx")
        notes = [f"{name} stays in FP32: its values would overflow FP16." for name in overflowing]
        return Built(built.target, built.files, twin=twin, notes=tuple(notes))


class TransformerBackend(OnnxBackend):
    methods = (dynamic.METHOD,)

    @property
    def layers(self) -> Sequence[Layer]:
        return [it for it in float_graph(self.job).layers if it.core.kind in dynamic.PRODUCTS]

    @property
    def recipe_options(self) -> Sequence[str]:
        return ()

    @property
    def savings(self) -> Sequence[str]:
        return ("pack_floats",)

    @property
    def forecast_backend(self) -> Backend:
        return shared_cpu_backend(self.job, TransformerBackend)

    def _quantise(
        self, model: onnx.ModelProto, graph: FloatGraph, recipe: Recipe
    ) -> onnx.ModelProto:
        dynamic.quantise(model, recipe.quantised(self.layers))
        dynamic.quantise_tables(model)
        return model


def shared_cpu_backend(
    job: Job, kind: type[OnnxBackend] = OnnxBackend, *, fuse_swish: bool = False
) -> Backend:
    """Returns a back end for this CPU with no limits, so that it can measure for any target."""
    x86 = builtin_targets()["x86-cpu"]
    build = x86.build | {"fuse_swish": fuse_swish}
    free = msgspec.structs.replace(
        x86, build=build, limits=type(x86.limits)(), stand_in_options=x86.options
    )
    return job.shared(("cpu backend", kind.__name__, fuse_swish), lambda: kind(job, free))


def _without_int8(target: Target) -> Target:
    """Returns the target with TensorRT's INT8 mode off.

    With that mode on and no Q/DQ nodes, TensorRT would look for a calibration table.
    """
    provider = dict(target.options.get("provider", {}))
    if not provider.pop("trt_int8_enable", False):
        return target
    return msgspec.structs.replace(target, options=target.options | {"provider": provider})


def _with_fastest_kernels(target: Target) -> Target:
    session = {key: it for key, it in _session(target).items() if key != AVOID_SATURATION}
    return msgspec.structs.replace(target, options=target.options | {"session": session})


def _session(target: Target) -> dict[str, str]:
    return dict(target.options.get("session", {}))


def _save(model: onnx.ModelProto, target: Target, path: Path) -> Built:
    onnx.save(model, path)
    return Built(target, (path,))
