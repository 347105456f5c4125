"""`python -m benchmarks.poses`: MoveNet alone, and on a detector's crops, by pycocotools.

The other benchmarks' cases of poses and oriented boxes get their models here too.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgefleet_builder import build
from edgefleet_builder.chains.opening import open_chain
from edgefleet_builder.importing import import_source
from edgefleet_builder.progress import Progress
from tests.builder import real_models
from tests.builder.environments import trained_on_shapes
from tests.builder.models import write_spec
from tests.support.chains import with_steps

TASKS = {"pose": "pose", "obb": "detection", "seg": "segmentation"}
BOX_ROWS = 5  # Of the pose network's table: the box and its one class.
CROPS = {"as by default": {}, "tight": {"margin": 0, "aspect": 0}}


def rearranged(source, out, rows, gains=None, **metadata):
    """A copy of an Ultralytics export that gives those rows of its table, times `gains`."""
    model = onnx.load(source)
    graph, name = model.graph, model.graph.output[0].name
    for node in graph.node:
        node.output[:] = ["table" if it == name else it for it in node.output]
    gains = np.ones(len(rows)) if gains is None else gains
    constants = {"rows": np.array(rows), "gains": np.array(gains, np.float32)[:, None]}
    graph.initializer.extend(numpy_helper.from_array(it, key) for key, it in constants.items())
    graph.node.append(helper.make_node("Gather", ["table", "rows"], ["chosen"], axis=1))
    graph.node.append(helper.make_node("Mul", ["chosen", "gains"], [name]))
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(rows)
    stated = {it.key: it.value for it in model.metadata_props} | metadata
    helper.set_model_props(model, {key: str(it) for key, it in stated.items()})
    onnx.save(model, out)
    return str(out)


def with_keypoints(source, out, order, values=(0, 1, 2)):
    rows = [*range(BOX_ROWS), *(BOX_ROWS + 3 * at + it for at in order for it in values)]
    return rearranged(source, out, rows, kpt_shape=[len(order), 3])


def at_full_size(kind, folder, pictures):
    """The spec of the network for shapes at 640 pixels, and its inputs. A pose has 17 keypoints.

    Each input has that many `pictures` of one to three shapes, at the scale that it was trained on.
    """
    home, size = trained_on_shapes(kind), (640, 640)
    source = import_source(
        str(home / "model.pt"), folder, Progress(), size=size, allow_pickle=True
    ).path
    if kind == "pose":
        source = with_keypoints(source, folder / "model.onnx", [it % 5 for it in range(17)])
    (inputs := folder / "inputs").mkdir()
    files = sorted((home / "images/val").iterdir())
    for number in range(8):
        whole = Image.new("RGB", (1280, 1280), (114, 114, 114))
        for at in range(pictures):
            shown = Image.open(files[(number * pictures + at) % len(files)])
            whole.paste(shown, (at % 6 * 212, at // 6 * 212))
        whole.save(inputs / f"{number}.png")
    table = {"source": str(source), "task": TASKS[kind], "data": {"calibration": "inputs"}}
    return write_spec(folder / "model.toml", **table, budget={"min_agreement": 0}), sorted(
        inputs.iterdir()
    )


def chain_score(data, folder, options):
    """Each person's score is the detector's times the pose's, as top-down methods have it."""
    (inner := folder / "part").mkdir(parents=True)
    part = real_models.movenet(data, inner, name="pose", data={}, output={"score_threshold": 0})
    step = {"kind": "crop", "part": str(part), "labels": ["person"]} | options
    spec = with_steps(real_models.yolox(data, folder, data={}), step)
    program = open_chain(spec, Path(tempfile.mkdtemp(dir=folder)), Progress()).program
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(data / "coco_masks/keypoints.json")
        truth.dataset.setdefault("info", {})
        results = [
            {"image_id": key, "category_id": 1, "score": box.score * it["score"]}
            | {"keypoints": np.ravel(it["keypoints"]).tolist()}
            for key, image in truth.imgs.items()
            for box in program.predict(
                (data / "coco_masks/images" / image["file_name"]).read_bytes()
            )
            for it in (box.extra or {}).get("pose", ())
        ]
        scoring = COCOeval(truth, truth.loadRes(results), "keypoints")
        for stage in (scoring.evaluate, scoring.accumulate, scoring.summarize):
            stage()
    return 100 * scoring.stats[0]


def main():
    data = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (it,) = build(real_models.movenet(data, folder), ["arm-litert"], folder / "out").artifacts
        print(
            f"MoveNet on whole pictures: OKS mAP {it.score:.1f}, drop {it.drop:.1f}, "
            f"{it.bytes / 1e6:.1f} MB, {it.performance.p50_ms:.1f} ms"
        )
        for how, options in CROPS.items():
            print(f"On YOLOX-nano's crops, {how}: {chain_score(data, folder / how, options):.1f}")


if __name__ == "__main__":
    main()
