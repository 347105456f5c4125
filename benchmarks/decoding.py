"""Each task's decoding beside its model's own time, on one thread, and the size of its answers.

EDGEFLEET_TEST_DATA=... python -m benchmarks.decoding [CASE...]
"""

import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks import poses
from edgefleet_builder import build
from edgefleet_builder.spec.draft import write_draft
from edgefleet_ota.release import read_release
from tests.builder import real_models
from tests.builder.environments import framework, run

ROUNDS = 3


@dataclass
class Case:
    spec: Path
    inputs: list[Path]
    targets: tuple[str, ...] = ("cpu",)


def photos(data, name="coco"):
    return sorted((data / name / "images").iterdir())


def yolox(data, folder):
    return Case(real_models.yolox(data, folder), photos(data), ("cpu", "x86-cpu"))


def nanodet(data, folder):
    spec = _drafted(data / "models/nanodet_m_320.onnx", folder, data / "coco_masks/images")
    return Case(spec, photos(data))


def detr(data, folder):
    """At a small size, where decoding weighs most."""
    spec = _drafted("hf://facebook/detr-resnet-50", folder)
    spec.write_text(spec.read_text().replace("[800, 800]", "[384, 512]"))
    return Case(spec, photos(data)[:8])


def _drafted(source, folder, calibration=None):
    write_draft(source, spec := folder / "model.toml")
    line = f'calibration = "{calibration}"' if calibration else ""
    spec.write_text(spec.read_text().replace('# calibration = "calibration/"', line))
    return spec


def movenet(data, folder):
    """With no threshold, so that each picture has a pose to decode."""
    spec = real_models.movenet(data, folder, output={"score_threshold": 0})
    return Case(spec, photos(data, "coco_masks"), ("arm-litert",))


def deeplab(data, folder):
    return Case(
        real_models.deeplab(data, folder), photos(data, "coco_masks"), ("cpu", "arm-litert")
    )


def segformer(data, folder):
    """The smallest one, with 150 classes. Its weights are random, so it finds many regions."""
    script, pictures = Path(real_models.__file__).with_name("segformer_export.py"), photos(data)
    run(framework("pytorch"), "-I", script, folder, pictures[0])
    return Case(_drafted(folder / "segformer", folder), pictures[:8])


def shapes(kind, pictures):
    return lambda data, folder: Case(*poses.at_full_size(kind, folder, pictures), ("x86-cpu",))


# Each takes the folder of the test data, and an empty one for its files.
CASES = {
    "yolox": yolox,
    "nanodet": nanodet,
    "detr": detr,
    "movenet": movenet,
    "poses": shapes("pose", 3),
    "oriented": shapes("obb", 3),
    "oriented-dense": shapes("obb", 36),
    "deeplab": deeplab,
    "segformer": segformer,
    "instances": shapes("seg", 3),
    "instances-dense": shapes("seg", 36),
}


def measure(pipeline, inputs):
    """Takes medians of the thread's own time, which leaves out other work on the machine."""
    inferring, decoding, sizes = [], [], []
    for path in inputs * ROUNDS:
        given = pipeline.prepare(path.read_bytes())
        start = time.thread_time()
        outputs = pipeline.outputs(given)
        middle = time.thread_time()
        answer = pipeline.task.decode(outputs, given.geometry)
        decoding.append(1000 * (time.thread_time() - middle))
        inferring.append(1000 * (middle - start))
        sizes.append(len(msgspec.json.encode(pipeline.task.reply(answer))) / 1000)
    model, rest = statistics.median(inferring), statistics.median(decoding)
    return (
        f"model {model:.1f} ms, decoding {rest:.2f} ms ({rest / model:.1%}), "
        f"answer {statistics.median(sizes):.1f} kB, at most {max(sizes):.1f}"
    )


def main(*names):
    data = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            case, out = CASES[name](data, Path(folder)), Path(folder, "out")
            build(case.spec, case.targets, out)
            for target, artifact in read_release(out).items():
                figures = measure(artifact.open(on_cpu=True, threads=1)[0], case.inputs)
                print(f"{name}, {target} ({artifact.manifest.precision}): {figures}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
