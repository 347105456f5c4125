"""The releases of the `mistakes` benchmark: good ones, and changes to each."""

import csv
import itertools
import json
import random
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

from benchmarks import mistake_chats, mistake_rows, mistake_speech, spoken_digits
from benchmarks.poses import TASKS, rearranged, with_keypoints
from benchmarks.resnet import photos
from edgefleet import Preprocessor
from edgefleet.demo.resnet18 import write_resnet18
from edgefleet_builder.importing import import_source
from edgefleet_builder.importing.frameworks import environment
from edgefleet_builder.progress import Progress
from tests.builder.environments import trained_on_shapes

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SENTIMENT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass
class Family:
    """A change replaces keys of `spec`, also inside its tables."""

    name: str
    target: str
    spec: dict
    labelled: str  # The evaluation data with its labels,
    unlabelled: str  # and the same without.
    traffic: list  # Bodies that chose nothing in any build.
    mistakes: dict = field(default_factory=dict)
    honest: dict = field(default_factory=dict)


def resnet(folder):
    """Each mistake comes with the fine-tune, so that none is the old model under another spec."""
    names = (photos() / "labels.txt").read_text().splitlines()
    calibration, evaluation = (_rows(f"{role}.csv") for role in ("calibration", "evaluation"))
    scored = [(path, index) for path, index in evaluation if names.count(names[index]) == 1][:200]
    _link(folder / "plain", [path for path, _ in scored])
    for name, rows in (("calibration", calibration[:48]), ("other", calibration[100:148])):
        _link(folder / name, [path for path, _ in rows])
    _table(folder / "named.csv", "path", [(path, names[index]) for path, index in scored])
    _table(folder / "numbered.csv", "path", scored)
    picture = {"resize": "crop", "crop_fraction": 0.95, "filter": "bicubic", **IMAGENET}
    write_resnet18(folder / "model.onnx")
    tuned = _fine_tune(folder, picture, calibration)
    order = np.random.default_rng(0).permutation(len(names))
    noise = np.random.default_rng(0).standard_normal

    def model(name, change=None, **renamed):
        return {"source": _edited(tuned, folder / f"{name}.onnx", change, renamed)}

    def labels(name, lines):
        (folder / f"{name}.txt").write_text("\n".join(lines))
        return {"labels": f"{name}.txt"}

    def fed(**keys):
        return {"source": str(tuned), "input": keys}

    def head(change):
        return lambda name, value: change(value) if name.startswith("fc.") else value

    shifted = fed() | labels("shifted", [*names[1:], names[0]])
    larger = import_source("hf://microsoft/resnet-50", folder, Progress()).path
    spec = {"source": "model.onnx", "task": "classification", "input": picture}
    spec |= labels("labels", names) | {"data": {"calibration": "calibration"}}
    traffic = [path.read_bytes() for path, _ in evaluation[400:]]
    family = Family("resnet", "cpu", spec, "named.csv", "plain", traffic)
    family.mistakes = {
        "labels shifted by one": shifted,
        "the same, with classes by number": shifted | {"labelled": "numbered.csv"},
        "BGR for RGB": fed(color="bgr"),
        "no normalisation": fed(mean=0, std=1),
        "a crop of 0.5": fed(crop_fraction=0.5),
        "a renamed input": model("input", image="input_0"),
        "a renamed output": model("output", logits="output_0"),
        "always one class": model(
            "one", lambda name, it: it + 30 * np.eye(1000)[0] if name == "fc.bias" else it
        ),
        "damaged weights": model(
            "damaged", lambda _, it: it + 0.12 * it.std() * noise(it.shape) * (it.ndim == 4)
        ),
    }
    family.honest = {
        "a fine-tune": fed(),
        "a new class": model("added", head(lambda it: np.concatenate([it, it.mean(0)[None]])))
        | labels("added", [*names, "something else"]),
        "classes reordered with the outputs": model("reordered", head(lambda it: it[order]))
        | labels("reordered", [names[at] for at in order]),
        "ResNet-50": {
            "source": _edited(larger, folder / "larger.onnx", None, {"pixel_values": "image"}),
            "input": {"crop_fraction": 0.875},
        },
    }
    return family


def resnet_int8(folder):
    """The others stay in float, because each build that quantises takes minutes."""
    family = resnet(folder)
    family.name, family.target = "resnet_int8", "x86-cpu"
    family.mistakes, family.honest = {}, {"a recalibration": {"data": {"calibration": "other"}}}
    return family


def yolox(folder):
    data = photos().parent
    names = (data / "coco/classes.txt").read_text().splitlines()
    for name, lines in (("labels", names), ("shifted", [*names[1:], names[0]])):
        (folder / f"{name}.txt").write_text("\n".join(lines))
    _link(folder / "plain", sorted((data / "coco/images").iterdir()))
    picture = {"resize": "letterbox", "anchor": "top-left", "filter": "linear", "color": "bgr"}
    spec = {
        "source": str(data / "models/yolox_nano.onnx"),
        "task": "detection",
        "labels": "labels.txt",
        "input": picture | {"range": [0, 255]},
        "output": {"decoder": "yolox"},
    }
    traffic = [it.read_bytes() for it in sorted((data / "coco_masks/images").iterdir())]
    family = Family("yolox", "cpu", spec, str(data / "coco/instances.json"), "plain", traffic)
    family.mistakes = {
        "pixels from 0 to 1": {"input": {"range": [0, 1]}},
        "RGB for BGR": {"input": {"color": "rgb"}},
        "another decoder": {"output": {"decoder": "yolov5"}},
        "a threshold of 0.85": {"output": {"score_threshold": 0.85}},
        "labels shifted by one": {"labels": "shifted.txt"},
        "a crop for a letterbox": {"input": {"resize": "crop", "crop_fraction": 0.7}},
    }
    family.honest = {
        "a threshold of 0.45": {"output": {"score_threshold": 0.45}},
        "a centred letterbox": {"input": {"anchor": "center"}},
    }
    return family


def nanodet(folder):
    family, data = yolox(folder), photos().parent
    scaling = {"mean": [103.53, 116.28, 123.675], "std": [57.375, 57.12, 58.395]}
    family.name = "nanodet"
    family.spec |= {
        "source": str(data / "models/nanodet_m_320.onnx"),
        "input": {"filter": "linear", "color": "bgr", "range": [0, 255], **scaling},
        "output": {"decoder": "nanodet"},
    }
    family.mistakes = {
        "no normalisation": {"input": {"mean": 0, "std": 1}},
        "labels shifted by one": {"labels": "shifted.txt"},
        "another decoder": {"output": {"decoder": "detr"}},
    }
    family.honest = {"a threshold of 0.35": {"output": {"score_threshold": 0.35}}}
    return family


def detr(folder):
    family = yolox(folder)
    family.name = "detr"
    family.spec = {
        "source": "hf://facebook/detr-resnet-50",
        "task": "detection",
        "input": {"size": [384, 512]},
    }
    family.mistakes = {
        "a sigmoid for its softmax": {"output": {"softmax": False}},
        "COCO's 80 names for its 91": {"labels": "labels.txt"},
        "BGR for RGB": {"input": {"color": "bgr"}},
    }
    family.honest = {"a threshold of 0.5": {"output": {"score_threshold": 0.5}}}
    return family


def sentiment(folder):
    """Its sentences are made from templates, which also give their labels."""
    source = import_source(SENTIMENT, folder, Progress())
    shutil.copyfile(source.config.tokenizer, folder / "tokenizer.json")
    sentences = _reviews()
    _table(folder / "labelled.csv", "text", sentences[:200])
    (folder / "plain.txt").write_text("\n".join(text for text, _ in sentences[:200]))
    for name, lines in (("labels", "NEGATIVE\nPOSITIVE"), ("swapped", "POSITIVE\nNEGATIVE")):
        (folder / f"{name}.txt").write_text(lines)
    text = {"tokenizer": "tokenizer.json", "max_length": 128}
    spec = {"source": str(source.path), "task": "classification", "labels": "labels.txt"}
    traffic = [json.dumps({"text": text}).encode() for text, _ in sentences[200:]]
    family = Family("sentiment", "cpu", spec | {"text": text}, "labelled.csv", "plain.txt", traffic)
    cased = hf_hub_download("google-bert/bert-base-cased", "tokenizer.json")

    def turned(name, value):
        return np.flip(value, value.shape.index(2)) if ".classifier." in f".{name}" else value

    family.mistakes = {
        "swapped labels": {"labels": "swapped.txt"},
        "another model's tokenizer": {"text": {"tokenizer": cased}},
        "texts cut at 10 tokens": {"text": {"max_length": 10}},
    }
    family.honest = {
        "texts cut at 64 tokens": {"text": {"max_length": 64}},
        "classes reordered with the outputs": {
            "source": _edited(source.path, folder / "turned.onnx", turned, {}),
            "labels": "swapped.txt",
        },
    }
    return family


def digits(folder):
    """Each mistake comes with a second training, as the ResNet's do with its fine-tune."""
    held_out = spoken_digits.split(folder)
    _link(folder / "plain", [])
    for number, file in enumerate(held_out):
        (folder / f"plain/{number}.wav").symlink_to(file)
    names = spoken_digits.names()
    (folder / "shifted.txt").write_text("\n".join([*names[1:], names[0]]))
    spec = spoken_digits.SPEC | {"source": str(spoken_digits.trained(seed=0))}
    traffic = [it.read_bytes() for it in sorted((folder / "train").glob("*/*.wav"))]
    random.Random(0).shuffle(traffic)
    family = Family("digits", "cpu", spec, "test", "plain", traffic)
    again = {"source": str(spoken_digits.trained(seed=1))}
    family.mistakes = {
        "16 kHz for 8": again | {"audio": {"sample_rate": 16_000}},
        "HTK's mel scale for Slaney's": again | {"audio": {"htk": True}},
        "torchaudio's defaults for librosa's": again | {"audio": {"library": "torchaudio"}},
        "labels shifted by one": again | {"labels": "shifted.txt"},
    }
    family.honest = {"a second training": again, "more overlap": {"audio": {"overlap": 0.75}}}
    return family


def power(folder):
    return Family("power", *mistake_rows.power(folder))


def smol(folder):
    return Family("smol", *mistake_chats.smol(folder))


def whisper(folder):
    return Family("whisper", *mistake_speech.whisper(folder))


def faults(folder):
    return Family("faults", *mistake_rows.faults(folder))


def poses(folder):
    family = _shapes("poses", "pose", folder)

    def model(name, *order):
        return {"source": with_keypoints(family.spec["source"], folder / f"{name}.onnx", *order)}

    family.mistakes = {
        "left and right swapped": model("sides", (0, 2, 1, 4, 3)),
        "x and y swapped": model("axes", range(5), (1, 0, 2)),
        "a keypoint fewer": model("fewer", range(4)),
    }
    return family


def oriented(folder):
    family = _shapes("oriented", "obb", folder)
    negated = rearranged(family.spec["source"], folder / "negated.onnx", range(7), [*[1] * 6, -1])
    family.mistakes = {"the angle negated": {"source": negated}}
    return family


def deeplab(folder):
    data = photos().parent
    source = data / "models/deeplabv3_257_float.tflite"
    names = import_source(str(source), folder, Progress()).config.labels
    swapped = [{"person": "chair", "chair": "person"}.get(it, it) for it in names]
    (folder / "swapped.txt").write_text("\n".join(swapped))
    _link(folder / "plain", sorted((data / "coco_masks/images").iterdir()))
    spec = {"source": str(source), "task": "segmentation"}
    traffic = [it.read_bytes() for it in sorted((data / "coco/images").iterdir())]
    family = Family("deeplab", "cpu", spec, str(data / "coco_masks"), "plain", traffic)
    family.mistakes = {
        "BGR for RGB": {"input": {"color": "bgr"}},
        "pixels from 0 to 255": {"input": {"range": [0, 255]}},
        "two labels swapped": {"labels": "swapped.txt"},
    }
    family.honest = {"a bicubic filter": {"input": {"filter": "bicubic"}}}
    return family


def instances(folder):
    """Each mistake leaves the boxes as they were."""
    family = _shapes("instances", "seg", folder)

    def model(name, weights, sign=1):
        rows, gains = [*range(7), *(7 + it for it in weights)], [*[1] * 7, *[sign] * 32]
        return {"source": rearranged(family.spec["source"], folder / f"{name}.onnx", rows, gains)}

    family.mistakes = {
        "masks inverted": model("inverted", range(32), -1),
        "prototypes in another order": model("reversed", range(31, -1, -1)),
    }
    return family


def _shapes(name, kind, folder):
    """One of Ultralytics' networks, as trained on drawn shapes."""
    home = trained_on_shapes(kind)
    _link(folder / "plain", sorted((home / "images/val").iterdir()))
    spec = {"source": str(home / "model.onnx"), "task": TASKS[kind]}
    traffic = [it.read_bytes() for it in sorted((home / "images/train").iterdir())]
    honest = {"a threshold of 0.4": {"output": {"score_threshold": 0.4}}}
    return Family(name, "cpu", spec, str(home / "data.yaml"), "plain", traffic, honest=honest)


def _reviews():
    openings = ("", "Honestly, ", "After a month of daily use, ", "I had my doubts, but ")
    things = ("the pump", "this camera", "the new valve", "the service", "their manual", "the kit")
    verdicts = {
        "POSITIVE": ("is excellent", "works beautifully", "was worth every penny", "is a joy"),
        "NEGATIVE": ("is dreadful", "keeps failing", "was a waste of money", "is a letdown"),
    }
    endings = (".", ", if you ask me.", " in this climate.")
    made = [
        ("".join((opening, thing, " ", verdict, ending)).capitalize(), label)
        for label, said in verdicts.items()
        for opening, thing, verdict, ending in itertools.product(openings, things, said, endings)
    ]
    random.Random(0).shuffle(made)
    return made


def _rows(name):
    rows = csv.DictReader((photos() / name).read_text().splitlines())
    return [(photos() / row["path"], int(row["label"])) for row in rows]


def _table(path, heading, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([(heading, "label"), *rows])


def _link(folder, files):
    folder.mkdir()
    for file in files:
        (folder / file.name).symlink_to(file)


def _fine_tune(folder, picture, rows):
    prepare = Preprocessor(size=(224, 224), **picture)
    images = np.concatenate([prepare(path.read_bytes()) for path, _ in rows])
    np.savez(samples := folder / "training.npz", images=images, labels=[it for _, it in rows])
    script, tuned = Path(__file__).with_name("fine_tune.py"), folder / "tuned.onnx"
    command = [environment("pytorch"), "-P", script, folder / "model.onnx", samples, tuned]
    subprocess.run(command, check=True)
    return tuned


def _edited(source, out, change, renamed):
    """With each weight passed through `change`, and with other names for some tensors."""
    model = onnx.load(source)
    graph = model.graph
    for weight in graph.initializer if change else ():
        value = numpy_helper.to_array(weight)
        changed = change(weight.name, value).astype(value.dtype)
        weight.CopyFrom(numpy_helper.from_array(changed, weight.name))
        if weight.name == "fc.bias":
            graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(changed)
    for value in (*graph.input, *graph.output):
        value.name = renamed.get(value.name, value.name)
    for names in (it for node in graph.node for it in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    onnx.save(model, out)
    return str(out)
