"""The demo's camera: a clip of coins on two belts, and a detector for them.

The detector is not trained. It finds bright discs, which is enough to show tracks and counts.
"""

import random
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

MODEL, CAMERA, LINE = "coins", "belts", "middle"
WIDTH, HEIGHT, FPS = 512, 288, 10
FRAMES, STEP = 230, 10  # The clip's length, and the pixels that a belt moves in each frame.
RADIUS = 22
COINS = ((155, 50), (215, 51), (44, 54), (102, 195))  # Their centres in scikit-image's photo.
SCALE, WINDOW, STRIDE = 4, 16, 4  # The detector sees the frame that many times smaller.

_SPEC = f"""\
name = "{MODEL}"
version = "1.0.0"
source = "coins.onnx"
task = "detection"
labels = "labels.txt"

[output]
decoder = "yolov5"

[data]
calibration = "frames"

[known_answers]
count = 2
synthetic = false
"""
_CONFIG = f"""\
share_inputs = true

[cameras.{CAMERA}]
source = "belts.mp4"
model = "{MODEL}"
enabled = false
"""

Pixels = NDArray[np.uint8]


def prepare(folder: Path) -> tuple[Path, Path]:
    """Writes the clip and the detector. Returns the detector's spec, and an agent's own file."""
    import av

    (folder / "frames").mkdir(parents=True)
    belts = _belt(1), _belt(2)
    with av.open(folder / "belts.mp4", "w") as clip:
        stream = clip.add_stream("libx264", FPS, {"preset": "ultrafast"})
        stream.width, stream.height = WIDTH, HEIGHT
        for number in range(FRAMES):
            frame = _frame(belts, number)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
            if number % 30 == 0:
                Image.fromarray(frame).save(folder / "frames" / f"{number}.jpg")
        clip.mux(stream.encode(None))
    onnx.save(_detector(), folder / "coins.onnx")
    (folder / "labels.txt").write_text("coin")
    (spec := folder / "coins.toml").write_text(_SPEC)
    (config := folder / "agent.toml").write_text(_CONFIG)
    return spec, config


def _belt(seed: int) -> Pixels:
    """Returns a loop of belt that passes once in the clip, so that the clip has no seam."""
    photo = np.asarray(Image.open(str(files("skimage") / "data" / "coins.png")))
    chance, side = random.Random(seed), 2 * RADIUS
    belt = np.full((100, FRAMES * STEP), 44, np.uint8)
    belt[:, ::50] = 30
    disc = np.hypot(*np.mgrid[-RADIUS:RADIUS, -RADIUS:RADIUS]) < RADIUS - 1
    left = 0
    while left + 3 * side < belt.shape[1]:
        (x, y), top = chance.choice(COINS), chance.randrange(8, 92 - side)
        coin = photo[y - RADIUS : y + RADIUS, x - RADIUS : x + RADIUS]
        np.copyto(belt[top : top + side, left : left + side], coin, where=disc)
        left += chance.randrange(3 * side, (4 + 3 * seed) * side)
    return belt


def _frame(belts: tuple[Pixels, Pixels], number: int) -> Pixels:
    frame = np.full((HEIGHT, WIDTH), 16, np.uint8)
    for belt, top, way in zip(belts, (30, 158), (-1, 1), strict=True):
        columns = np.arange(WIDTH) + way * STEP * number
        frame[top : top + len(belt)] = belt.take(columns, axis=1, mode="wrap")
    return frame


def _detector() -> onnx.ModelProto:
    """For each window: the middle of what is bright in it, and how nearly that is a whole coin."""
    height, width, side = HEIGHT // SCALE, WIDTH // SCALE, 2 * RADIUS / SCALE
    rows, columns = np.mgrid[:height, :width] + 0.5
    cells = height * width // STRIDE**2
    constants = {
        "gain": np.full((1, 3, 1, 1), 40 / 3),
        "threshold": np.full(1, -40 * 0.33),
        "places": np.stack([columns, rows])[None],
        "tiny": np.array(1e-3),
        "per_coin": np.array(WINDOW**2 / side**2),
        "sizes": np.full((1, 2, height // STRIDE, width // STRIDE), side),
    }
    pads = [(WINDOW - STRIDE) // 2] * 4
    pool = {"kernel_shape": [WINDOW] * 2, "strides": [STRIDE] * 2, "pads": pads}
    node = helper.make_node
    nodes = [
        node("Conv", ["image", "gain", "threshold"], ["contrast"]),
        node("Sigmoid", ["contrast"], ["bright"]),
        node("Mul", ["bright", "places"], ["weighted"]),
        node("AveragePool", ["bright"], ["area"], count_include_pad=1, **pool),  # type: ignore[arg-type]
        node("AveragePool", ["weighted"], ["moments"], count_include_pad=1, **pool),  # type: ignore[arg-type]
        node("Add", ["area", "tiny"], ["some_area"]),
        node("Div", ["moments", "some_area"], ["centres"]),
        node("Mul", ["area", "per_coin"], ["share"]),
        node("HardSigmoid", ["share"], ["score"], alpha=1.2, beta=0.0),
        node("Concat", ["centres", "sizes", "score", "score"], ["grid"], axis=1),
        node("Reshape", ["grid", "shape"], ["columns"]),
        node("Transpose", ["columns"], ["boxes"], perm=[0, 2, 1]),
    ]
    tensors = [numpy_helper.from_array(it.astype(np.float32), n) for n, it in constants.items()]
    tensors.append(numpy_helper.from_array(np.array([1, 6, cells]), "shape"))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, height, width])
    boxes = helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [1, cells, 6])
    graph = helper.make_graph(nodes, MODEL, [image], [boxes], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
