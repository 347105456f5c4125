"""LiteRT, or tflite-runtime where a board has that, on the CPU or through a delegate."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.runtimes import LoadRequest, RuntimeInfo, Setup, load_failure, numpy_clash
from edgefleet_targets.runtimes.tiny_models import tiny_model
from edgefleet_targets.tensors import Quantisation, TensorInfo, Tensors

# NXP's images have an Ethos-U delegate for each package, built against that package.
ETHOS_U_DELEGATES = {
    "ai_edge_litert": Path("/usr/lib/liblitert_ethosu_delegate.so"),
    "tflite_runtime": Path("/usr/lib/libethosu_delegate.so"),
}
SETUP = {
    "ethos-u": Setup(
        ("dev/ethosu0",),
        "Use the runtime and the Ethos-U delegate of NXP's image, from an environment that was "
        "made with --system-site-packages.",
    ),
}


def choose_package() -> str:
    """The first that is installed, unless only a later one has its own delegate."""
    installed = [it for it in ETHOS_U_DELEGATES if find_spec(it)] or ["ai_edge_litert"]
    return next((it for it in installed if ETHOS_U_DELEGATES[it].exists()), installed[0])


PACKAGE = choose_package()
LIBRARY = f"{PACKAGE}.interpreter"


def accelerators(root: Path) -> dict[str, str]:
    return {"ethos-u": "/dev/ethosu0" if (root / "dev/ethosu0").exists() else ""}


def probe() -> RuntimeInfo:
    if PACKAGE == "tflite_runtime" and not np.__version__.startswith("1."):
        # PyPI's build imports cleanly beside NumPy 2, and then fails on every model. NXP's works.
        try:
            import_module(LIBRARY).Interpreter(model_path=str(tiny_model("litert", "cpu")))
        except (ImportError, SystemError):
            return RuntimeInfo(problem=numpy_clash("tflite-runtime"))
    delegates = {"ethos-u": ("int8",)} if _find_delegate("ethos-u") else {}
    return RuntimeInfo(import_module(PACKAGE).__version__, {"cpu": ("int8", "fp32"), **delegates})


def open_model(request: LoadRequest) -> "LiteRt":
    if problem := probe().problem:
        raise UnavailableError(problem)
    return LiteRt(request)


class LiteRt:
    def __init__(self, request: LoadRequest) -> None:
        settings = {} if request.processor == "cpu" else _delegate_settings(request)
        threads = request.threads or len(os.sched_getaffinity(0))
        try:
            self._interpreter = import_module(LIBRARY).Interpreter(
                model_path=str(request.model), num_threads=threads, **settings
            )
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise load_failure("LiteRT", request.model, error) from error
        if settings and all(
            op["op_name"] != "DELEGATE" for op in self._interpreter._get_ops_details()
        ):
            raise UnavailableError(f"The {request.processor} delegate left the model on the CPU.")
        self._inputs = self._interpreter.get_input_details()
        self._outputs = self._interpreter.get_output_details()
        self.version: str = import_module(PACKAGE).__version__
        self.processor = request.processor
        self.inputs = tuple(map(_describe, self._inputs))
        self.outputs = tuple(map(_describe, self._outputs))

    def infer(self, inputs: Tensors) -> Tensors:
        interpreter = self._interpreter
        try:
            self._resize(inputs)
            for detail in self._inputs:
                interpreter.set_tensor(detail["index"], inputs[detail["name"]])
            interpreter.invoke()
            return {d["name"]: interpreter.get_tensor(d["index"]) for d in self._outputs}
        except (KeyError, ValueError, RuntimeError) as error:
            raise ModelError(f"LiteRT failed to run the model: {error}") from error

    def _resize(self, inputs: Tensors) -> None:
        if all(tuple(d["shape"]) == inputs[d["name"]].shape for d in self._inputs):
            return
        try:
            for detail in self._inputs:
                shape = inputs[detail["name"]].shape
                self._interpreter.resize_tensor_input(detail["index"], shape, strict=True)
            self._interpreter.allocate_tensors()
        finally:
            self._inputs = self._interpreter.get_input_details()


def _find_delegate(processor: str) -> Path | None:
    libraries = (ETHOS_U_DELEGATES[PACKAGE], *ETHOS_U_DELEGATES.values())
    return next((it for it in libraries if processor == "ethos-u" and it.exists()), None)


def _delegate_settings(request: LoadRequest) -> dict[str, Any]:
    lite = import_module(LIBRARY)
    library = request.options.get("delegate", _find_delegate(request.processor))
    if library is None:
        raise UnavailableError(f"LiteRT has no delegate for {request.processor}.")
    if Path(library).is_absolute() and not Path(library).exists():
        raise UnavailableError(f"The {request.processor} delegate, {library}, is not installed.")
    try:
        delegate = lite.load_delegate(str(library), request.options.get("delegate_options", {}))
    except (OSError, ValueError) as error:
        raise UnavailableError(f"LiteRT cannot start the delegate {library}: {error}") from error
    # Without XNNPACK, the default delegate, any delegated node belongs to ours.
    resolver = lite.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return {"experimental_delegates": [delegate], "experimental_op_resolver_type": resolver}


def _describe(detail: dict[str, Any]) -> TensorInfo:
    scale, zero_point = detail["quantization"]
    dtype = np.dtype(detail["dtype"])
    quantised = scale and dtype.kind in "iu"
    return TensorInfo(
        detail["name"],
        tuple(detail["shape_signature"].tolist()),
        dtype.name,
        Quantisation(float(scale), int(zero_point)) if quantised else None,
    )
