"""Small sources from the real PyTorch and Transformers."""

import json
import shutil
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.importing import import_source
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import InputError
from tests.builder.environments import framework, run
from tests.builder.models import classifier_project
from tests.support.processes import OPERATOR, call, call_json


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("made"), Path(__file__).with_name("make_pytorch.py")
    run(framework("pytorch"), "-I", script, folder, "program", "training", "pickled", "bert")
    return folder


@pytest.mark.slow
def test_an_exported_program_is_built_and_checked_each_time(made, tmp_path, cache):
    data = {"evaluation": "calibration"}
    spec = classifier_project(tmp_path, source=str(made / "model.pt2"), data=data)
    assert build(spec, ["cpu", "arm-cpu"], tmp_path / "out").passed
    manifest = edgefleet.Pipeline.open(tmp_path / "out", "cpu").manifest
    assert (manifest.origin.location, manifest.origin.kind) == ("model.pt2", "pytorch")
    assert "torch" in manifest.origin.exporter
    assert manifest.pipeline.inputs[0].shape == (-1, 3, 24, 24)
    assert b"site-packages" not in (tmp_path / "out/cpu/model.onnx").read_bytes()

    (export,) = cache.glob("exports/*/model.onnx")
    model = onnx.load(export)
    weight = max(model.graph.initializer, key=lambda it: len(it.raw_data))
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.05, weight.name))
    onnx.save(model, export)
    with pytest.raises(InputError, match="The export changes the output"):
        build(spec, ["cpu"], tmp_path / "out")
    assert not export.exists()


def test_an_export_that_differs_from_the_framework_is_refused(made):
    with pytest.raises(InputError, match=r"changes the output .* training mode"):
        import_source("training.pt2", made, Progress())


@pytest.mark.slow
def test_pickled_code_is_refused_before_it_runs(made):
    with pytest.raises(InputError, match=r"holds pickled code \(posix.mkdir\).*--allow-pickle"):
        import_source("pickled.pt2", made, Progress())
    assert not (made / "ran").exists()


@pytest.mark.slow
def test_a_transformers_checkpoint_brings_its_labels_and_tokenizer(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert call_json(OPERATOR, "init", made / "bert")["task"] == "classification"
    assert Path("bert-labels.txt").read_text().split() == ["calm", "alarm"]
    assert "max_length = 48" in Path("model.toml").read_text()
    call(OPERATOR, "build", "model.toml", "--target", "cpu", "--out", "out")
    pipeline = edgefleet.Pipeline.open("out")
    scores = {it.label: it.score for it in pipeline.predict("The pump is HOT!")}
    assert scores["alarm"] == pytest.approx(float((made / "bert.score").read_text()), abs=1e-4)
    assert pipeline.predict("pump " * 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 2}, "lacks weights"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "custom code"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_to_answer_is_refused(made, tmp_path, change, message):
    config = shutil.copytree(made / "bert", tmp_path / "bert") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        import_source("bert", tmp_path, Progress())
