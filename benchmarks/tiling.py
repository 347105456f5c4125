"""What tiles find in large pictures, each made of six COCO photos side by side.

python -m benchmarks.tiling
"""

import json
import os
from pathlib import Path

import numpy as np
from PIL import Image

from edgefleet_builder.metrics.boxes import mean_average_precision
from edgefleet_targets.pipeline import Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.profiles import find_target
from edgefleet_targets.programs import MAIN, TILE, Program, StepSpec
from edgefleet_targets.programs.crop import answer_in
from edgefleet_targets.programs.tile import TileOptions
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.boxes import suppress

CELL, ACROSS, DOWN = 640, 3, 2


def yolox(data):
    runtime, _ = open_runtime(find_target("cpu"), data / "models/yolox_nano.onnx", on_cpu=True)
    framing = {"resize": "letterbox", "anchor": "top-left", "filter": "linear"}
    spec = PipelineSpec(
        task="detection",
        inputs=runtime.inputs,
        outputs=runtime.outputs,
        image=ImageSpec(size=(416, 416), color="bgr", range=(0, 255), **framing),
        output=OutputSpec(decoder="yolox"),
    )
    return Pipeline(spec, (), runtime)


def mosaics(data):
    """Yields each picture with its true boxes, and the place of each photo in it."""
    coco, count = json.loads((data / "coco/instances.json").read_bytes()), ACROSS * DOWN
    for first in range(0, len(coco["images"]) - count + 1, count):
        picture, truth, places = Image.new("RGB", (ACROSS * CELL, DOWN * CELL), (114,) * 3), [], []
        for n, image in enumerate(coco["images"][first : first + count]):
            left, top = CELL * (n % ACROSS), CELL * (n // ACROSS)
            photo = Image.open(data / "coco/images" / Path(image["file_name"]).name)
            picture.paste(photo.convert("RGB"), (left, top))
            places.append((left, top, left + photo.width, top + photo.height))
            for it in (it for it in coco["annotations"] if it["image_id"] == image["id"]):
                x, y, width, height = np.add(it["bbox"], (left, top, 0, 0))
                truth.append((x, y, x + width, y + height, 0, it["category_id"]))
        yield np.asarray(picture), np.array(truth), places


def rows(answer):
    best_first = sorted(answer, key=lambda it: -it.score)
    return np.array([(*it.box, it.score, it.index) for it in best_first]).reshape(-1, 6)


def main():
    model = yolox(data := Path(os.environ["EDGEFLEET_TEST_DATA"]))
    tiled, found, truths = Program({MAIN: model}, [StepSpec(TILE, options={"size": CELL})]), {}, []
    for pixels, truth, places in mosaics(data):
        frame = model.input.decode(pixels)
        windows = TileOptions(CELL).windows(model.spec.image.size, frame.height, frame.width)
        tiles = rows(it for window in windows for it in answer_in(model, frame, window))
        ways = {
            "No tiles": rows(model.predict(pixels)),
            "Tiles, and plain suppression": tiles[suppress(tiles[:, :4], tiles[:, 5], 0.45, 300)],
            "The step `tile`": rows(tiled.predict(pixels)),
            "Each photo alone": rows(it for box in places for it in answer_in(model, frame, box)),
        }
        truths.append(truth)
        for name, boxes in ways.items():
            found.setdefault(name, []).append(boxes)
    print(f"{len(truths)} pictures")
    for name, boxes in found.items():
        print(f"{name}: mAP {mean_average_precision(boxes, truths):.1f}")


if __name__ == "__main__":
    main()
