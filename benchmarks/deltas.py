"""The size of an update to INT8 ResNet-18, beside zstd, xdelta3 and bsdiff.

The real fine-tune runs if TORCH_PYTHON names a Python with torch, onnx and numpy.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.resnet import build_release, photos
from edgefleet import Preprocessor
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import TensorMap
from edgefleet_ota.release import read_release

PEERS = {
    "zstd": "zstd -qf -19 --long=27 --patch-from={old} {new} -o {out}",
    "xdelta3": "xdelta3 -f -9 -e -s {old} {new} {out}",
    "bsdiff": "bsdiff {old} {new} {out}",
}
# In a new process, so that its peak memory is the delta's alone.
APPLY = """
import filecmp, os, re, sys
from edgefleet_ota.delta.apply import apply_delta
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
delta, old, new, out = sys.argv[1:]
before = peak()
with open(out, "wb") as made:
    apply_delta(open(delta, "rb"), open(old, "rb"), made, os.path.getsize(new))
print((peak() - before) * 1024)
assert filecmp.cmp(new, out, shallow=False)
"""


def disturb(source, out, share, prefix=""):
    """Adds noise of `share` of each tensor's standard deviation."""
    model, chance = onnx.load(source), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.name.startswith(prefix):
            value = numpy_helper.to_array(tensor)
            noise = chance.normal(0, share * value.std(), value.shape).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(value + noise, tensor.name))
    onnx.save(model, out)


def fine_tune(source, out):
    prepare = Preprocessor(
        size=(224, 224),
        resize="crop",
        crop_fraction=0.875,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    rows = list(csv.DictReader((photos() / "calibration.csv").read_text().splitlines()))
    images = np.concatenate([prepare((photos() / row["path"]).read_bytes()) for row in rows])
    np.savez(
        samples := out.with_suffix(".npz"), images=images, labels=[int(it["label"]) for it in rows]
    )
    script = Path(__file__).with_name("fine_tune.py")
    subprocess.run([os.environ["TORCH_PYTHON"], "-P", script, source, samples, out], check=True)


def largest_file(release, target):
    file = max(read_release(release)[target].manifest.model_files, key=lambda it: it.size)
    tensors = decode((release / file.tensor_map.path).read_bytes(), TensorMap, "map").tensors
    return ModelFile(release / file.path, tensors)


def residual_entropy(new, old):
    """In bytes: order 0, tensor by tensor, over the 8-bit weights."""
    earlier, bits = {it.name: it for it in old.tensors}, 0.0
    for span in new.tensors:
        if span.dtype.endswith("int8") and span.name in earlier:
            a, b = (
                np.fromfile(file.path, np.uint8, span.length, offset=at.offset)
                for file, at in ((new, span), (old, earlier[span.name]))
            )
            counts = np.unique(a - b, return_counts=True)[1]
            bits -= (counts * np.log2(counts / span.length)).sum()
    return bits / 8


def compare(change, new, old, scratch, peers):
    size, out, start = new.path.stat().st_size, scratch / "patch", time.perf_counter()
    with out.open("wb") as file:
        make_delta(new, old, file)
    seconds, ours = time.perf_counter() - start, out.stat().st_size
    command = [sys.executable, "-c", APPLY, out, (old or new).path, new.path, scratch / "made"]
    memory = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    cells = [f"{ours / 1e3:,.0f}", f"{ours / size:.1%}", f"{seconds:.1f}", f"{memory / 1e6:.0f}"]
    cells.append(f"{residual_entropy(new, old) / 1e3:,.0f}" if old else "")
    for template in peers if old else ():
        words = [word.format(old=old.path, new=new.path, out=out) for word in template.split()]
        subprocess.run(words, check=True, capture_output=True)
        cells.append(f"{out.stat().st_size / 1e3:,.0f}")
    print_row(change, cells)


def print_row(title, cells):
    print(f"{title:22}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "targets", nargs="*", default=["arm-cpu", "intel-cpu", "arm-litert", "jetson"]
    )
    targets = parser.parse_args().targets
    if missing := [name for name in PEERS if not shutil.which(name)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    with tempfile.TemporaryDirectory() as name:
        scratch, source = Path(name), Path(name) / "base.onnx"
        base = build_release(scratch, "base", targets)
        disturb(source, scratch / "new-last-layer.onnx", 0.5, "fc.")
        disturb(source, scratch / "noise-1-percent.onnx", 0.01)
        changes = {"new-last-layer": 0, "recalibrated": 32, "noise-1-percent": 0}
        if "TORCH_PYTHON" in os.environ:
            fine_tune(source, scratch / "real-fine-tune.onnx")
            changes["real-fine-tune"] = 0
        else:
            print("No real fine-tune, because TORCH_PYTHON is not set.")
        for change, first in changes.items():
            build_release(scratch, change, targets, first_photo=first, previous=base)
        for target in targets:
            old = largest_file(base, target)
            # The peers take minutes on a file, so they run for the first target only.
            peers = PEERS if target == targets[0] else {}
            print(f"\n{target}: {old.path.name}, {old.path.stat().st_size / 1e3:,.0f} kB")
            print_row("kB", ["ours", "of file", "make, s", "apply, MB", "entropy", *peers])
            compare("first install", old, None, scratch, ())
            for change in changes:
                compare(
                    change, largest_file(scratch / change, target), old, scratch, peers.values()
                )


if __name__ == "__main__":
    main()
