"""Models of text, from their data to their answers."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.data.texts import read_texts
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from tests.builder.environments import FREE_TARGETS, new_cache, run, side
from tests.builder.text_models import VOCABULARY, sentence, text_project, transformer
from tests.support.marks import slow

TARGETS = [name for name in FREE_TARGETS if name not in ("ethos-u65", "amd-gpu", "intel-gpu")]
TEXTS = [('It runs "hot", again', "alarm"), ("Ça va; steady", "calm")]


@pytest.fixture(scope="module", params=[slow("embedding"), "classification"])
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path_factory.mktemp("cache")))
        report = build(text_project(folder, request.param), TARGETS, folder / "release")
    return request.param, folder, report


def tokens(text):
    ids = np.array([[1, *map(VOCABULARY.index, text.split())]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def source_output(folder, text):
    return ort.InferenceSession(folder / "model.onnx").run(None, tokens(text))[0]


def test_every_target_answers_as_the_source_does(built):
    task, folder, report = built
    assert [it.reason for it in report.artifacts] == [None] * len(TARGETS)
    assert report.reference.metric == {"embedding": "cosine", "classification": "top-1"}[task]
    assert report.reference.score > 95
    wanted = source_output(folder, text := "part3 leak part7 smoke")
    for target in TARGETS:
        pipeline = edgefleet.Pipeline.open(folder / "release", target)
        answer = pipeline.predict(text.upper())[0]
        if task == "embedding":
            mean = wanted[0].mean(axis=0)
            assert np.linalg.norm(answer.values) == pytest.approx(1, abs=1e-5)
            assert answer.values @ mean / np.linalg.norm(mean) > 0.99, target
        else:
            assert answer.label == "alarm", target
        (raw,) = pipeline.infer(tokens(text)).values()  # With no trace of any padding.
        assert raw.shape == wanted.shape, target


def test_a_cpu_gets_dynamic_ranges_and_a_small_table(built):
    *_, report = built
    for artifact in report.artifacts:
        if artifact.target in ("x86-cpu", "arm-cpu"):
            assert artifact.recipe == "INT8 with dynamic ranges"
            assert artifact.bytes < 0.4 * report.reference.bytes


def test_the_oldest_supported_runtime_gives_the_same_numbers(built, require):
    _, folder, _ = built
    inputs, model = tokens("part9 quiet"), folder / "release/arm-cpu/model.onnx"
    script = (
        "import json, sys, onnxruntime as ort; session = ort.InferenceSession(sys.argv[1]); "
        "print(session.run(None, json.loads(sys.argv[2]))[0].tolist())"
    )
    given = json.dumps({name: value.tolist() for name, value in inputs.items()})
    old = json.loads(run(side(require, "old-runtimes") / "bin/python", "-Ic", script, model, given))
    assert np.allclose(old, ort.InferenceSession(model).run(None, inputs)[0], atol=0.1)


def test_a_long_text_is_cut_and_a_bad_one_is_the_callers_fault(built):
    _, folder, _ = built
    pipeline = edgefleet.Pipeline.open(folder / "release", "x86-cpu")
    start = " ".join(["steady"] * 15)
    assert pipeline.predict(f"{start} {'smoke ' * 5000}") == pipeline.predict(start)
    assert pipeline.predict(json.dumps({"text": ""}).encode())
    for given, message in (
        (b"plain words", "Send JSON"),
        (b'{"text": 7}', "Expected `str`"),
        (np.zeros((4, 4, 3), np.uint8), "takes text"),
        ("\ud800", "not valid Unicode"),
        ("x" * 100_001, "past the limit"),
    ):
        with pytest.raises(InputError, match=message):
            pipeline.predict(given)
    good = tokens("hot")
    for inputs, message in (
        (good | {"input_ids": good["input_ids"] + 1000}, "numbers from 0 to 210"),
        (good | {"attention_mask": np.ones((1, 5), int)}, "one shape"),
        (tokens("hot " * 16), "at most 16 tokens"),
    ):
        with pytest.raises(InputError, match=message):
            pipeline.infer(inputs)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.slow
def test_a_model_of_fixed_length_pools_no_padding(tmp_path, pooling):
    (open_length := tmp_path / "open").mkdir()
    text_project(open_length, "embedding")
    spec = text_project(tmp_path, "embedding", 16, text=None, output={"pooling": pooling})
    assert build(spec, ["cpu", "arm-cpu"], tmp_path / "out").passed
    states = source_output(open_length, "leak part1")[0]
    wanted = states.mean(axis=0) if pooling == "mean" else states[0]
    got = edgefleet.Pipeline.open(tmp_path / "out", "cpu").predict("leak part1")[0].values
    assert np.allclose(got, wanted / np.linalg.norm(wanted), atol=1e-5)


@pytest.mark.slow
def test_synthetic_known_answers_hold_none_of_the_users_texts(tmp_path):
    build(text_project(tmp_path, "embedding"), ["cpu"], tmp_path / "out")
    sent = {json.loads(it.read_text())["text"] for it in tmp_path.glob("out/cpu/known/*")}
    assert len(sent) == 8
    assert not sent & set(map(sentence, range(140)))


def test_a_length_that_the_model_cannot_take_stops_the_build(tmp_path):
    spec = text_project(tmp_path, "embedding")
    onnx.save(transformer("embedding", positions=12), tmp_path / "model.onnx")
    with pytest.raises(InputError, match="fails on 16 tokens"):
        build(spec, ["cpu"], tmp_path / "out")


@pytest.mark.slow
def test_init_writes_a_spec_that_builds(tmp_path):
    text_project(tmp_path, "embedding").unlink()
    config = {"model_type": "bert", "max_position_embeddings": 24}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert write_draft(tmp_path / "model.onnx", tmp_path / "model.toml").task == "embedding"
    assert "max_length = 24" in (tmp_path / "model.toml").read_text()
    assert build(tmp_path / "model.toml", ["cpu"], tmp_path / "out").passed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": {"tokenizer": "labels.txt"}}, "not a tokenizer"),
        ({"input": {"size": [8, 8]}}, "takes text"),
        ({"text": {"max_length": 17}}, "the model takes 16 tokens"),
        ({"data": {"calibration": "model.onnx"}}, "is not text"),
        ({"source": "elsewhere/model.onnx"}, "has no tokenizer"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    spec = text_project(tmp_path, "classification", 16, **changes)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/model.onnx").hardlink_to(tmp_path / "model.onnx")
    with pytest.raises(InputError, match=message):
        build(spec, ["cpu"], tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"It runs ""hot"", again",alarm\nÇa va; steady,calm\n'),
        (
            "a.CSV",
            '\ufeffMay\r\n\r\nLabel;Id;Text\r\nalarm;1;"It runs ""hot"", again"\r\n;;\r\n'
            'calm;2;"Ça va; steady"',
        ),
        ("a.tsv", 'sentence\tmood\nIt runs "hot", again\talarm\nÇa va; steady\tcalm\n'),
        ("a.jsonl", "\n\n".join(json.dumps({"Text": a, "label": b}) for a, b in TEXTS)),
    ],
)
def test_each_form_of_data_reads_alike(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    samples = read_texts(tmp_path / name, labelled=True).samples
    assert [(json.loads(it.read())["text"], it.label) for it in samples] == TEXTS


def test_class_folders_label_their_files(tmp_path):
    for text, label in TEXTS:
        (tmp_path / label).mkdir()
        (tmp_path / label / "1.TXT").write_text(f"{text}\n")
    samples = read_texts(tmp_path, labelled=True).samples
    assert [(json.loads(it.read())["text"], it.label) for it in samples] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "it is hot,alarm\n", "no column headed 'text'"),
        ("a.csv", "text,label\nhot, again,alarm\n", "line 2 has extra cells"),
        ("a.csv", 'text,label\n"hot,alarm\nfine,calm\n', "Check its quotes"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2 has a label"),
        ("a.jsonl", "[1]", "line 1 should be like"),
        ("a.txt", "\n \n", "holds no text"),
    ],
)
def test_unclear_data_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name, labelled=True)
