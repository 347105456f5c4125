"""Installs Rockchip's toolkit once its terms are accepted, and runs its compiler and simulator."""

import os
import subprocess
import sys
import weakref
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np

from edgefleet_builder.errors import RefusedError, one_line
from edgefleet_builder.tool_environment import TIMEOUT_SECONDS, run_tool, tool_environment
from edgefleet_targets.runtimes.rknn import Rknn, Signature

VERSION = "2.5.0"
NAME = f"rknn-toolkit2 {VERSION}"
ACCEPTANCE = "EDGEFLEET_ACCEPT_TERMS"
TERMS = "https://github.com/airockchip/rknn-toolkit2/blob/master/LICENSE"
# Its own list would bring OpenCV's windows, and a PyTorch that no other environment of ours shares.
INSTALLS = (
    (
        "numpy==1.26.4", "onnx==1.18.0", "onnxruntime<1.27", "protobuf==4.25.4", "torch==2.13.0",
        "opencv-python-headless==4.11.0.86", "setuptools==80.9.0",
        "fast-histogram", "psutil", "ruamel.yaml", "scipy", "tqdm",
    ),
    ("--no-deps", f"rknn-toolkit2=={VERSION}"),
)  # fmt: skip
LAST_PYTHON = (3, 12)
_SCRIPT = Path(__file__).with_name("toolkit_main.py")


def environment() -> Path:
    return tool_environment("rknn-toolkit2", INSTALLS, before_install=_check_may_install)


def compile_model(python: Path, model: Path, chip: str, out: Path) -> str:
    """Returns the compiler's log."""
    command = (python, "-I", _SCRIPT, "compile", model, chip, out)
    return run_tool(command, "Rockchip's toolkit cannot compile the model", model.parent)


def simulate(python: Path, model: Path, signature: Signature) -> Rknn:
    """The simulator cannot read a compiled file, so the toolkit builds the model again for it."""
    return Rknn(signature, _Simulator(python, model, signature).run, VERSION)


def _check_may_install() -> None:
    if "rockchip" not in os.environ.get(ACCEPTANCE, "").lower().replace(",", " ").split():
        raise RefusedError(
            "This target needs Rockchip's rknn-toolkit2, and to download that is to accept its "
            f"terms. Read them at {TERMS}. If you accept them, set {ACCEPTANCE}=rockchip and "
            "build again."
        )
    if sys.version_info[:2] > LAST_PYTHON:
        raise RefusedError(
            "Rockchip's toolkit needs Python 3.12 or older. Build with one of those."
        )


class _Simulator:
    """A process that simulates one model, for as long as this object lives."""

    def __init__(self, python: Path, model: Path, signature: Signature) -> None:
        self._log, self._outputs = model.with_name("simulator.log"), len(signature.outputs)
        self._link, theirs = Pipe()
        with theirs, self._log.open("w") as log:
            process = subprocess.Popen(
                (python, "-I", _SCRIPT, "simulate", model, signature.chip, str(theirs.fileno())),
                cwd=model.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        weakref.finalize(self, _stop, process)

    def run(self, inputs: list[Any]) -> list[Any]:
        try:
            # As plain values, because the two ends have different versions of NumPy.
            self._link.send([(it.shape, it.tobytes()) for it in inputs])
            if not self._link.poll(TIMEOUT_SECONDS):
                raise RefusedError("Rockchip's simulator gives no answer.")
            return [np.frombuffer(self._link.recv_bytes(), "f4") for _ in range(self._outputs)]
        except (EOFError, OSError) as error:
            said = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RefusedError(f"Rockchip's simulator stopped: {one_line(said)}") from error


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
