"""A plugin's runtime, with an accelerator that holds one model at a time, as a Hailo does.

ONNX Runtime does the sums. A profile's options say how long they take, and whether a CPU can.
"""

import fcntl
import os
import time
from dataclasses import replace
from pathlib import Path

from edgefleet.plugins import ModelError, RuntimeInfo, UnavailableError
from edgefleet_targets.runtimes import onnx_runtime


def accelerators(root):
    return {"fake-npu": "A fake"}


def probe():
    return RuntimeInfo("1", {"cpu": ("fp32",), "npu": ("fp32",)})


def open_model(request):
    if request.options.get("refuses"):
        raise UnavailableError("This runtime has nothing for a CPU.")
    return _Model(request)


class _Model:
    def __init__(self, request):
        if request.processor == "npu":
            self._device = Path(os.environ["FAKE_NPU"]).open("a")  # noqa: SIM115 - Until it dies.
            try:
                fcntl.flock(self._device, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print("clash", file=self._device, flush=True)
                raise ModelError("The accelerator is in use.") from None
        self._model = onnx_runtime.open_model(replace(request, processor="cpu", options={}))
        self.version, self.processor = "1", request.processor
        self.inputs, self.outputs = self._model.inputs, self._model.outputs
        times = request.options.get("ms", {})
        self._seconds = times.get(str(request.threads), times.get("any", 0)) / 1000

    def infer(self, inputs):
        time.sleep(self._seconds)
        return self._model.infer(inputs)
