"""Models of one convolution that negates its input, to show that a runtime computes.

`python -m tests.device_targets.make_tiny_models` writes them.
"""

from pathlib import Path


def tiny_model(runtime: str, processor: str) -> Path:
    """The file for one of the built-in runtimes that can use a CPU."""
    if processor == "qnn":  # Not every such NPU computes in float.
        return Path(__file__).with_name("negate_uint8.onnx")
    lite = "negate_vela.tflite" if processor == "ethos-u" else "negate.tflite"
    return Path(__file__).with_name(lite if runtime == "litert" else "negate.onnx")
