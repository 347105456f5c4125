"""Plays rknn-toolkit-lite2, which fails by returning -1 or None. It runs what `rknn` wrote."""

import os
from pathlib import Path

from rknn.api import run


class RKNNLite:
    NPU_CORE_AUTO = 0

    def load_rknn(self, path):
        self.model = path
        return 0

    def init_runtime(self, core_mask):
        return 0

    def inference(self, inputs, data_type="uint8"):
        if (flag := os.environ.get("FAKE_NPU_BROKEN")) and Path(flag).exists():
            return None
        return run(self.model, [it.astype(data_type) for it in inputs])
