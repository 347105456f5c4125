"""OpenCV's DNN module as a runtime."""

import cv2
import msgspec

from edgefleet.plugins import (
    LoadRequest,
    ModelError,
    Runtime,
    RuntimeInfo,
    TensorInfo,
    Tensors,
    UnavailableError,
)

Ports = tuple[TensorInfo, ...]


def probe() -> RuntimeInfo:
    return RuntimeInfo(cv2.__version__, {"cpu": ("fp32",)})


def open_model(request: LoadRequest) -> Runtime:
    if request.processor != "cpu":
        raise UnavailableError(f"This adapter cannot use {request.processor}.")
    return OpenCvRuntime(request)


class OpenCvRuntime:
    def __init__(self, request: LoadRequest) -> None:
        self.version, self.processor = cv2.__version__, "cpu"
        ports = msgspec.json.decode(request.model.read_bytes(), type=tuple[Ports, Ports])
        self.inputs: Ports = ports[0]
        self.outputs: Ports = ports[1]
        cv2.setNumThreads(request.threads or -1)
        try:
            self._net = cv2.dnn.readNetFromONNX(str(request.model.with_suffix(".onnx")))
        except cv2.error as error:
            raise ModelError(f"OpenCV cannot load the model: {error}") from error

    def infer(self, inputs: Tensors) -> Tensors:
        names = [info.name for info in self.outputs]
        try:
            for name, value in inputs.items():
                self._net.setInput(value, name)
            return dict(zip(names, self._net.forward(names), strict=True))
        except cv2.error as error:
            raise ModelError(f"OpenCV failed to run the model: {error}") from error
