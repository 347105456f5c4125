"""The packages of each framework's exporter. They are installed on first use, and only then."""

from pathlib import Path

from edgefleet_builder.side_environment import side_environment

_TORCH, _ONNX = "torch==2.13.0", "onnx==1.24.0"
INSTALLS: dict[str, tuple[tuple[str, ...], ...]] = {
    "pytorch": ((_TORCH, _ONNX, "onnxscript==0.7.2", "transformers==5.27.1", "pillow"),),
    "ultralytics": (
        (_TORCH, _ONNX, "matplotlib", "opencv-python-headless", "psutil", "pyyaml", "requests"),
        # It asks for an OpenCV that needs a screen's libraries, and for what only training uses.
        ("--no-deps", "ultralytics==8.4.190", "torchvision==0.28.0"),
    ),
    "tensorflow": (
        ("tensorflow-cpu==2.22.0", "keras==3.16.0", "tf2onnx==1.17.0", "jax==0.10.2", _ONNX),
    ),
}
ENVIRONMENT_OF = {
    "jax": "tensorflow",
    "keras": "tensorflow",
    "pytorch": "pytorch",
    "savedmodel": "tensorflow",
    "transformers": "pytorch",
    "ultralytics": "ultralytics",
}


def environment(name: str) -> Path:
    return side_environment(name, INSTALLS[name])
