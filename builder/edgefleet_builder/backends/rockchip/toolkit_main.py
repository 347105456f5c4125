"""Runs in the toolkit's environment, which has nothing of Edgefleet's.

compile MODEL CHIP OUT      writes the compiled model, and prints where its layers run
simulate MODEL CHIP LINK    answers each list of inputs that arrives on that file descriptor
"""

import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from rknn.api import RKNN


def build(model: str, chip: str, *, verbose: bool) -> Any:
    toolkit = RKNN(verbose=verbose)
    check(toolkit.config(target_platform=chip), f"take the chip {chip}")
    check(toolkit.load_onnx(model), "read the model")
    check(toolkit.build(do_quantization=False), "build the model")  # It has its ranges already.
    return toolkit


def check(status: int | None, what: str) -> None:
    if status:
        raise RuntimeError(f"It could not {what}.")


def simulate(toolkit: Any, link: "Connection[Any, Any]") -> None:
    check(toolkit.init_runtime(), "start its simulator")
    while True:
        inputs = [np.frombuffer(data, "f4").reshape(shape).copy() for shape, data in link.recv()]
        for output in toolkit.inference(inputs):
            link.send_bytes(np.asarray(output, "f4").tobytes())


def main(action: str, model: str, chip: str, last: str) -> None:
    if action == "compile":
        check(build(model, chip, verbose=True).export_rknn(last), "write the model")
    else:
        simulate(build(model, chip, verbose=False), Connection(int(last)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (RuntimeError, ValueError) as error:  # The toolkit's message is a whole traceback.
        sys.stdout.flush()
        sys.exit("\n" + (str(error).strip().rpartition("\n")[2] or repr(error)))
