"""Which file is the model, and what its neighbours say of it."""

import json

import pytest

from edgefleet_builder.importing import import_source
from edgefleet_builder.importing.config import read_config
from edgefleet_builder.importing.exporters import explain
from edgefleet_builder.importing.kinds import choose_file
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import InputError


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("onnx/model.onnx model.safetensors tf_model.h5", "model.safetensors"),
        ("onnx/model_quantized.onnx onnx/model.onnx", "onnx/model.onnx"),
        ("MLmodel data/model.pt2", "data/model.pt2"),
        ("2_Dense/model.safetensors model.safetensors", "model.safetensors"),
        ("BEST.ONNX README.md", "BEST.ONNX"),
    ],
)
def test_the_model_is_found_among_other_files(names, chosen):
    assert choose_file(names.split(), "here") == chosen


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("two", "several models, such as a.onnx, b.tflite"),
        ("pickles", "holds no model that can be read"),
        ("pickles/pytorch_model.bin", "not a kind of model"),
        ("best.pt", "is a pickle.*--allow-pickle"),
        ("hf://resnet-50", "should be like hf://OWNER/REPO"),
        ("models:/birds", "should be like models:/NAME/3"),
        ("models:/birds/1", "set MLFLOW_TRACKING_URI"),
    ],
)
def test_a_source_that_cannot_be_read_is_named(tmp_path, monkeypatch, written, message):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name in ("two/a.onnx", "two/b.tflite", "pickles/pytorch_model.bin", "best.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        import_source(written, tmp_path, Progress())


def card_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return read_config(folder, folder)


@pytest.mark.parametrize(
    ("processor", "wanted"),
    [
        ({"size": 224}, {"size": [224, 224], "resize": "stretch", "filter": "bilinear"}),
        (
            {"size": 224, "crop_pct": 0.9, "resample": 3},
            {"crop_fraction": 0.9, "filter": "bicubic"},
        ),
        (
            {"image_processor_type": "RfDetrImageProcessor", "size": 384, "resample": 2},
            {"size": [384, 384], "resize": "stretch", "filter": "linear"},
        ),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.9}, {"resize": "stretch"}),
        (
            {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}},
            {"size": [224, 224], "resize": "crop", "crop_fraction": 0.875},
        ),
        (
            {"size": 96, "do_rescale": False, "do_flip_channel_order": True},
            {"range": [0, 255], "color": "bgr"},
        ),
    ],
)
def test_an_image_processor_becomes_the_input_table(tmp_path, processor, wanted):
    config = card_of(tmp_path, {"preprocessor_config.json": processor})
    assert wanted.items() <= config.input.items()


def test_sentence_transformers_pooling_is_followed_or_refused(tmp_path):
    modules = [{"type": "models.Pooling", "path": "1_Pooling"}]
    files = {
        "modules.json": modules,
        "config.json": {"architectures": ["BertModel"]},
        "sentence_bert_config.json": {"max_seq_length": 256},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False},
    }
    config = card_of(tmp_path, files)
    assert (config.architecture, config.pooling, config.max_length) == ("BertModel", "cls", 256)
    with pytest.raises(InputError, match="pools by max_tokens"):
        card_of(tmp_path, {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}})
    with pytest.raises(InputError, match="a Dense module"):
        card_of(tmp_path, {"modules.json": [*modules, {"type": "models.Dense", "path": "2"}]})
    with pytest.raises(InputError, match="is not understood"):
        card_of(tmp_path, {"config.json": []})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["BertForQuestionAnswering"]}, "is not a classifier, a detector"),
        ({"architectures": ["OwlViTForObjectDetection"]}, "not a detector of the DETR family"),
        ({"architectures": ["T5Model"], "is_encoder_decoder": True}, "is not a classifier"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
    ],
)
def test_a_configuration_is_refused_before_anything_is_installed(
    tmp_path, monkeypatch, config, message
):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "empty"))
    card_of(tmp_path, {"config.json": {"model_type": "any"} | config, "model.safetensors": ""})
    with pytest.raises(InputError, match=message):
        import_source(str(tmp_path), tmp_path, Progress())
    assert not (tmp_path / "empty").exists()


def test_timms_configuration_becomes_the_input_table(tmp_path):
    given = {"input_size": [3, 224, 224], "crop_pct": 0.95, "mean": [0.5] * 3, "std": [0.2] * 3}
    config = card_of(tmp_path, {"config.json": {"num_classes": 9, "pretrained_cfg": given}})
    wanted = {"size": [224, 224], "resize": "crop", "crop_fraction": 0.95, "filter": "bicubic"}
    assert config.input == wanted | {"range": [0, 1], "mean": [0.5] * 3, "std": [0.2] * 3}
    assert config.architecture.endswith("ForImageClassification")


@pytest.mark.parametrize(
    "error",
    [
        ImportError("DinatModel requires the natten library. Run `pip install -U natten`."),
        ModuleNotFoundError("No module named 'natten'"),
    ],
)
def test_a_frameworks_advice_to_install_a_package_is_not_passed_on(error):
    assert "needs the package natten" in explain(error)
    assert "pip" not in explain(error)
