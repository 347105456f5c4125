"""Trained models from each framework and from the hub. Run them with `make test-heavy`."""

import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage.data import data_dir

from edgefleet.demo.resnet18 import REPOSITORY
from edgefleet_builder import build
from edgefleet_builder.importing import import_source
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import InputError
from tests.builder.environments import framework, run
from tests.builder.models import write_spec
from tests.builder.real_models import IMAGENET, photos
from tests.support.processes import OPERATOR, call, call_json

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture
def onto_a_device(site, agent_process, tmp_path):
    """From a model's address, by `init` and `build`, to a function that asks a real agent."""

    def deploy(address, size=None, most=0.4, **data):
        call(OPERATOR, "init", address, "--out", spec := tmp_path / "model.toml")
        lines = "".join(f'{role} = "{path}"\n' for role, path in data.items())
        spec.write_text(spec.read_text().replace("\n[budget]", f"{lines}\n[budget]"))
        if size:
            spec.write_text(re.sub(r"(?m)^size = .*", f"size = {size}", spec.read_text()))
        report = call_json(OPERATOR, "build", spec, "-t", "x86-cpu", "-o", tmp_path / "out")
        print(report["reference"], report["artifacts"])
        assert report["artifacts"][0]["bytes"] <= most * report["reference"]["bytes"]
        agent_process.start()
        site.await_online("one")
        site.client.publish(tmp_path / "out")
        assert site.roll_out("1.0.0", model=report["name"])["state"] == "completed"

        def ask(content=None, **options):
            return agent_process.post(content, report["name"], **options).raise_for_status().json()

        return report, ask

    return deploy


@pytest.fixture
def prose(tmp_path):
    """Sentences from Python's own reference."""
    found = re.findall(r"[A-Z][a-z ,'-]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    sentences = sorted(set(found))
    paths = {role: tmp_path / f"{role}.txt" for role in ("calibration", "evaluation")}
    paths["calibration"].write_text("\n".join(sentences[::4]))
    paths["evaluation"].write_text("\n".join(sorted(set(sentences) - set(sentences[::4]))))
    return paths


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", "google/vit-base-patch16-224", "timm/resnet18.a1_in1k"]
)
def test_a_classifier_goes_from_its_name_to_a_device(onto_a_device, test_data, name):
    report, ask = onto_a_device(f"hf://{name}", **photos(test_data))
    assert report["reference"]["score"] > (75 if "resnet18" in name else 85)
    assert "cat" in ask(Path(data_dir, "chelsea.png").read_bytes())["predictions"][0]["label"]


def test_a_detector_goes_from_its_name_to_a_device(onto_a_device, test_data, tmp_path):
    (few := tmp_path / "calibration").mkdir()
    for photo in sorted((test_data / "coco_masks/images").iterdir())[:24]:
        (few / photo.name).symlink_to(photo)
    data = {"calibration": few, "evaluation": test_data / "coco/instances.json"}
    report, ask = onto_a_device("hf://facebook/detr-resnet-50", [320, 416], 0.6, **data)
    assert report["reference"]["score"] > 25
    assert report["artifacts"][0]["precision"] in ("int8", "mixed")
    found = ask((test_data / "coco/images/000000000025.jpg").read_bytes())["predictions"]
    assert [it["label"] for it in found[:2]] == ["giraffe"] * 2


def test_a_repository_is_refused_before_its_weights_are_fetched(tmp_path):
    variables = {"HF_HUB_CACHE": str(tmp_path / "hub"), "EDGEFLEET_CACHE": str(tmp_path / "cache")}
    init = ["init", "hf://distilbert/distilgpt2", "--out", tmp_path / "model.toml"]
    assert "GPT2LMHeadModel is not" in call(OPERATOR, *init, env=variables, status=2).stderr
    assert not [*tmp_path.rglob("*.safetensors"), *tmp_path.glob("cache")]


def test_an_embedding_goes_from_its_name_to_a_device(onto_a_device, prose):
    report, ask = onto_a_device("hf://Xenova/all-MiniLM-L6-v2", **prose)
    assert report["artifacts"][0]["score"] > 98
    texts = ("The pump is overheating.", "The pump runs too hot.", "Lunch is at noon.")
    a, b, c = (np.array(ask(json={"text": text})["embedding"]) for text in texts)
    assert a @ b > 0.8
    assert a @ c < 0.2


def test_a_text_classifier_goes_from_its_name_to_a_device(onto_a_device, prose):
    _, ask = onto_a_device(f"hf://{SST2}", **prose)
    for text, label in (("A warm and clever film.", "POSITIVE"), ("Dull, and long.", "NEGATIVE")):
        assert ask(json={"text": text})["predictions"][0]["label"] == label


def test_one_file_of_a_repository_can_be_named(tmp_path):
    address = "hf://Xenova/all-MiniLM-L6-v2@main/onnx/model_quantized.onnx"
    source = import_source(address, tmp_path, Progress())
    assert (source.is_float, len(source.origin.revision)) == (False, 40)
    assert source.config.tokenizer.is_file()


@pytest.fixture(scope="module")
def resnets(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("resnets"), Path(__file__).parent
    np.savez(folder / "weights.npz", **load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    run(framework("pytorch"), "-I", here / "make_pytorch.py", folder, "resnet18")
    for backend in ("tensorflow", "jax"):
        variables = os.environ | {"KERAS_BACKEND": backend}
        run(framework("tensorflow"), "-I", here / "make_keras.py", folder, env=variables)
    return folder


@pytest.mark.parametrize("name", ["resnet18.pt2", "model.keras", "saved", "model.jax"])
def test_each_frameworks_resnet_keeps_its_score(resnets, test_data, tmp_path, name):
    picture = {"resize": "crop", "crop_fraction": 0.95, "filter": "bicubic", **IMAGENET}
    table = {"source": str(resnets / name), "input": picture, "data": photos(test_data)}
    spec = write_spec(tmp_path / "model.toml", task="classification", **table)
    report = build(spec, ["x86-cpu"], tmp_path / "out")
    print(report.reference, report.artifacts)
    assert report.passed
    assert report.reference.score > 75
    assert report.artifacts[0].bytes < 0.4 * report.reference.bytes


def test_an_h5_file_is_read(resnets):
    assert import_source("model.h5", resnets, Progress()).outputs[0].shape == (-1, 1000)


@pytest.mark.parametrize("name", ["lambda.keras", "lambda.h5"])
def test_a_lambda_layers_code_is_loaded_only_when_it_is_allowed(resnets, name):
    with pytest.raises(InputError, match="--allow-pickle"):
        import_source(name, resnets, Progress())
    assert import_source(name, resnets, Progress(), allow_pickle=True).outputs[0].shape == (-1, 3)
