"""Decoding with non-maximum suppression beside YOLOX-nano's own time, on one thread.

EDGEFLEET_TEST_DATA=... python -m benchmarks.builder_decoding
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from edgefleet_builder import build
from edgefleet_ota.release import read_release
from tests.builder import real_models

ROUNDS = 3


def main() -> None:
    data = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    pictures = [path.read_bytes() for path in sorted((data / "coco/images").iterdir())]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build(real_models.yolox(data, folder), ["cpu", "x86-cpu"], folder / "out")
        for target, artifact in read_release(folder / "out").items():
            pipeline, _ = artifact.open(on_cpu=True, threads=1)
            inferring, decoding = [], []
            for given in map(pipeline.prepare, pictures * ROUNDS):
                start = time.perf_counter()
                outputs = pipeline.outputs(given)
                middle = time.perf_counter()
                pipeline.task.decode(outputs, given.geometry)
                decoding.append(1000 * (time.perf_counter() - middle))
                inferring.append(1000 * (middle - start))
            model, rest = statistics.median(inferring), statistics.median(decoding)
            print(
                f"{target} ({artifact.manifest.precision}): model {model:.1f} ms, "
                f"decoding {rest:.2f} ms ({rest / model:.1%})"
            )


if __name__ == "__main__":
    main()
