"""Plays rknn-toolkit2, with the calls and the table of layers of its version 2.5."""

import shutil

import onnxruntime as ort

TABLE = """\
D RKNN: [14:21:06.902] 0    InputOperator      INT8     CPU    \\    (1,3,24,24)
D RKNN: [14:21:06.902] 1    ConvRelu           INT8     NPU    (1,3,24,24),(16,3,3,3),(16)
D RKNN: [14:21:06.902] 2    exDataConvert      INT8     CPU    (1,4,1,1)
D RKNN: [14:21:06.902] 3    OutputOperator     INT8     CPU    (1,4)    \\"""


def run(model, inputs):
    """Takes inputs of four axes with their channels last, and gives outputs in order."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = ort.InferenceSession(model, options)
    inputs = [it.transpose(0, 3, 1, 2) if it.ndim == 4 else it for it in inputs]
    return session.run(
        None, {n.name: it for n, it in zip(session.get_inputs(), inputs, strict=True)}
    )


class RKNN:
    def __init__(self, verbose):
        self.verbose = verbose

    def config(self, target_platform):
        return 0 if target_platform in ("rk3562", "rk3566", "rk3576", "rk3588") else -1

    def load_onnx(self, model):
        self.model = model
        return 0

    def build(self, do_quantization):
        print(TABLE * self.verbose)
        return 0

    def export_rknn(self, export_path):
        shutil.copyfile(self.model, export_path)
        return 0

    def init_runtime(self):
        return 0

    def inference(self, inputs):
        return run(self.model, inputs)
