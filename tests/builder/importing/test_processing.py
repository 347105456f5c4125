"""Our processing against the maker's: as a file records it, and as its framework runs it."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

from edgefleet_builder.formats.tflite_file import read_model, write_model
from edgefleet_builder.importing.processor import read_processor
from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from tests.builder.detectors import checked
from tests.builder.environments import framework, run
from tests.builder.models import LABELS, classifier_project, write_spec
from tests.support.marks import slow

PLAIN = {"size": 24, "do_normalize": False}
HALVES = {"size": 24, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.5, 0.2]}
UNLABELLED = {"evaluation": None}


@pytest.mark.parametrize(
    ("processor", "wanted"),
    [
        (HALVES | {"include_top": True}, {"std": [0.25, 0.25, 0.04]}),
        (
            HALVES | {"image_processor_type": "EfficientNetImageProcessor", "crop_size": 20},
            {"std": [0.25, 0.25, 0.04], "resize": "stretch", "filter": "bicubic"},
        ),
        (PLAIN | {"rescale_offset": True, "rescale_factor": 1 / 127.5}, {"range": [-1, 1]}),
        (HALVES | {"do_flip_channel_order": True}, {"color": "bgr", "mean": [0.3, 0.4, 0.5]}),
        (
            PLAIN | {"feature_extractor_type": "LevitFeatureExtractor", "crop_size": 24},
            {"resize": "crop", "crop_fraction": 0.875},
        ),
        (PLAIN | {"resample": 1, "do_pad": False, "pad_size": None}, {"filter": "bicubic"}),
    ],
)
def test_a_processors_options_are_followed(processor, wanted):
    settings, unsupported = read_processor(processor)
    assert wanted.items() <= settings.items()
    assert not unsupported


def beside_a_processor(folder, processor, **changes):
    names = dict(enumerate(LABELS))
    config = {"model_type": "x", "architectures": ["XForImageClassification"], "id2label": names}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return classifier_project(folder, **{"data": UNLABELLED} | changes)


@pytest.mark.parametrize(
    ("change", "message", "settling"),
    [
        ({"resample": 0}, "resample = 0", {"input": {"filter": "linear"}}),
        ({"size": {"shortest_edge": 24}}, "without a crop", {"input": {"resize": "crop"}}),
        ({"do_pad": True}, "do_pad", {"checks": {"accept": ["other-processing"]}}),
    ],
)
def test_what_cannot_be_followed_is_refused_until_the_spec_settles_it(
    tmp_path, change, message, settling
):
    with pytest.raises(InputError, match=message):
        checked(beside_a_processor(tmp_path, PLAIN | change))
    assert checked(beside_a_processor(tmp_path, PLAIN | change, **settling))


def test_a_spec_may_crop_otherwise_but_not_change_the_answers_greatly(tmp_path):
    crop = {"resize": "crop", "crop_fraction": 0.9}
    assert checked(beside_a_processor(tmp_path, PLAIN, input=crop))
    with pytest.raises(
        InputError, match=r'model\'s maker, on 20 samples\. That processing has color = "rgb"\.'
    ):
        checked(beside_a_processor(tmp_path, PLAIN, input=crop | {"color": "bgr"}))


def test_labels_let_a_spec_correct_a_wrong_configuration(tmp_path):
    wrong = PLAIN | {"do_flip_channel_order": True}
    job = checked(beside_a_processor(tmp_path, wrong, input={"color": "rgb"}, data={}))
    assert job.reference.spec.image.color == "rgb"


def deeplab(test_data, folder, **picture):
    source = str(test_data / "models/deeplabv3_257_float.tflite")
    job = checked(write_spec(folder / "a.toml", source=source, task="tensor", input=picture))
    given = job.reference.prepare(np.array([[[0, 0, 0], [255, 255, 255]]], np.uint8))
    (tensor,) = given.tensors.values()
    return job.labels, (tensor.min(), tensor.max())


@pytest.mark.parametrize("picture", [{}, slow({"range": [-1, 1]}), slow({"mean": 0.5, "std": 0.5})])
@pytest.mark.slow
def test_packed_normalisation_is_used_and_never_added_to_the_specs(test_data, tmp_path, picture):
    labels, levels = deeplab(test_data, tmp_path, **picture)
    assert (len(labels), labels[15], levels) == (21, "person", pytest.approx((-1, 1), abs=1e-4))


@pytest.mark.slow
def test_a_spec_that_contradicts_packed_normalisation_is_refused(test_data, tmp_path):
    with pytest.raises(InputError, match=r"mean = \[127.5\]"):
        deeplab(test_data, tmp_path, range=[0, 255])


@pytest.mark.slow
def test_an_ssd_brings_its_labels_and_all_its_settings(test_data, tmp_path):
    model = test_data / "models/ssd_mobilenet_v1_quant.tflite"
    assert write_draft(model, tmp_path / "a.toml").unset == ()
    assert checked(tmp_path / "a.toml").reference.predict(data.astronaut())[0].label == "person"


def test_packed_labels_may_be_missing_but_metadata_may_not_be_damaged(test_data, tmp_path):
    model, path = read_model(test_data / "models/yamnet.tflite"), tmp_path / "model.tflite"
    write_model(model, path)
    assert not zipfile.is_zipfile(path)
    write_draft(path, tmp_path / "a.toml")
    assert read_spec(tmp_path / "a.toml").labels is None
    model.buffers[model.metadata[-1].buffer].data = np.full(16, 200, np.uint8)
    write_model(model, path)
    with pytest.raises(InputError, match=r"metadata in .* is damaged"):
        write_draft(path, tmp_path / "b.toml")


@pytest.mark.slow
def test_a_checkpoint_is_held_against_transformers_own_processor(tmp_path):
    script = Path(__file__).with_name("make_pytorch.py")
    run(framework("pytorch"), "-I", script, tmp_path, "efficient")
    (photos := tmp_path / "photos").mkdir()
    for name in ("astronaut", "coffee", "chelsea", "rocket"):
        Image.fromarray(getattr(data, name)()).save(photos / f"{name}.jpg")
    table = {"source": "efficient", "task": "classification", "data": {"calibration": "photos"}}
    assert checked(write_spec(tmp_path / "a.toml", **table)).reference.spec.image.range == (-1, 1)

    file = tmp_path / "efficient/preprocessor_config.json"
    processor = json.loads(file.read_text())
    del processor["image_mean"], processor["image_std"]  # Its class then supplies 0.5.
    file.write_text(json.dumps(processor))
    with pytest.raises(InputError, match=r"of Transformers.*mean = \[0.75, 0.75, 0.75\] and std"):
        checked(tmp_path / "a.toml")


@pytest.mark.slow
def test_another_tokenizer_than_the_checkpoints_is_refused(tmp_path):
    run(framework("pytorch"), "-I", Path(__file__).with_name("make_pytorch.py"), tmp_path, "bert")
    other = Path(shutil.copy(tmp_path / "bert/tokenizer.json", tmp_path / "cased.json"))
    other.write_text(json.dumps(json.loads(other.read_text()) | {"normalizer": None}))
    (tmp_path / "texts.txt").write_text("The pump is HOT\nAll is Well\n")
    table = {"text": {"tokenizer": "cased.json"}, "data": {"calibration": "texts.txt"}}
    with pytest.raises(InputError, match="the checkpoint's own tokenizer"):
        checked(write_spec(tmp_path / "a.toml", source="bert", task="classification", **table))
