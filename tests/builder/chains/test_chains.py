"""Specs with steps, through the builder."""

import json
import shutil

import numpy as np
import pytest

import edgefleet
from edgefleet import InputError
from edgefleet_builder.chains.opening import open_chain
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.steps import read_steps
from edgefleet_ota.errors import MalformedError, UnsupportedError, WrongAnswersError
from edgefleet_ota.formats import FEATURES, PROGRAM
from edgefleet_ota.manifest import parse_manifest
from edgefleet_ota.release import read_release
from edgefleet_targets.programs import Program
from tests.builder.models import LABELS, sensor_inputs, sensor_project
from tests.builder.text_models import text_project
from tests.support.chains import (
    CROP,
    build_chain,
    chain_project,
    scene,
    skip_timing,
    with_steps,
    write_scenes,
)
from tests.support.checkout import PROJECT

BOX = (20, 30, 60, 70)
AFTER = {"kind": "python", "after": "steps.py:step"}
BEFORE = {"kind": "python", "before": "steps.py:step"}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    skip_timing(monkeypatch)


def objections(folder, old, *steps, allow_code=False, **changes):
    new = build_chain(folder, "2", *steps, **changes)
    (found,) = edgefleet.compare_releases(folder / "model.toml", new, [old], allow_code=allow_code)
    return " ".join(found.objections)


def test_a_chain_is_scored_proved_and_compared_as_one(tmp_path, monkeypatch):
    write_scenes(tmp_path / "boxes", range(100, 124), classes=lambda colour: "patch")
    write_scenes(tmp_path / "kinds", range(200, 208), classes=lambda colour: colour)
    data = {"calibration": "photos", "evaluation": "boxes/instances.json"}
    labelled = CROP | {"evaluation": "kinds/instances.json"}
    report = edgefleet.build(
        chain_project(tmp_path, labelled, data=data), "cpu", old := tmp_path / "1"
    )
    assert [(it.metric, it.score, it.samples) for it in report.artifacts[0].measures] == [
        ("end-to-end accuracy", 100, 24),
        ("end-to-end accuracy of colour", 100, 8),
    ]
    assert (list(report.parts), report.steps) == (["main", "colour"], ("model", "crop for colour"))
    assert "colour: Inputs as the model sees them" in (old / "report.html").read_text()

    pipeline = edgefleet.Pipeline.open(old)
    (found,) = pipeline.predict(scene(("yellow", BOX)))
    assert (found.label, found.extra["colour"][0]["label"]) == ("patch", "yellow")
    with pytest.raises(WrongAnswersError, match="with its colour"):  # Each model alone is right.
        read_release(old)["cpu"].prove(Program(pipeline.program.parts))
    with pytest.raises(InputError, match="Triton takes one model"):
        edgefleet.export_triton(old, tmp_path / "triton")
    assert "colour.onnx" in [it["name"] for it in edgefleet.release_sbom(old)["components"]]

    fields = json.loads(manifest := (old / "cpu/manifest.json").read_bytes())
    for change in ({"requires": []}, {"parts": {}}, {"steps": []}, {"program_answers": None}):
        with pytest.raises(MalformedError, match="step"):
            parse_manifest(json.dumps(fields | change).encode())
    with monkeypatch.context() as patch:  # As in 0.1.0.
        patch.setattr("edgefleet_ota.formats.FEATURES", FEATURES - {PROGRAM})
        with pytest.raises(UnsupportedError, match="requires program"):
            parse_manifest(manifest)

    said = objections(tmp_path, old, CROP, data=data, part={"input": {"color": "bgr"}})
    assert said.startswith("""The part 'colour': With color = "rgb" it would agree 100%""")


@pytest.mark.slow
def test_each_mistake_in_a_part_or_a_step_is_refused_and_an_honest_change_is_not(tmp_path):
    code = "def step(found): return [it | {'side': 'left'} for it in found]"
    old, steps = build_chain(tmp_path, "1", CROP, AFTER, code=code), (CROP, AFTER)
    retrained = {"code": code, "flaw": "uneven"}
    assert objections(tmp_path, old, *steps, **retrained) == ""
    shifted = objections(tmp_path, old, *steps, labels=np.roll(LABELS, 1), **retrained)
    assert "The part 'colour': With its labels in the old order" in shifted
    fewer = objections(tmp_path, old, CROP | {"labels": ["patch"]}, AFTER, code=code)
    assert fewer == "It no longer gives 'colour' for every label."
    assert "no longer has the classification model" in objections(tmp_path, old, AFTER, code=code)
    assert "agrees 0%" in objections(tmp_path, old, *steps, code="def step(found): return []")
    renamed = objections(tmp_path, old, *steps, code=code.replace("side", "half"))
    assert renamed == "Its predictions no longer have the field 'side'."
    other = {"code": code.replace("left", "right")}
    assert "fields that its steps add agree 0%" in objections(
        tmp_path, old, *steps, allow_code=True, **other
    )


@pytest.mark.slow
def test_earlier_code_runs_on_the_builder_only_when_allowed(tmp_path):
    ran = tmp_path / "ran"
    old = build_chain(tmp_path, "1", AFTER, code=f"open('{ran}', 'w').close()\nstep = lambda x: x")
    ran.unlink()
    with pytest.raises(InputError, match="--allow-code"):
        edgefleet.Pipeline.open(old)
    for allow_code in (False, True):
        assert (
            objections(tmp_path, old, AFTER, code="step = lambda y: y", allow_code=allow_code) == ""
        )
        assert ran.exists() == allow_code


@pytest.mark.slow
def test_a_model_goes_back_to_float_when_the_whole_misses_its_budget(tmp_path):
    lax = {"budget": {"min_agreement": 0}}
    spec = chain_project(tmp_path, CROP, flaw="outlier", part=lax)
    (artifact,) = (report := edgefleet.build(spec, "x86-cpu", tmp_path / "out")).artifacts
    assert [it.drop > 5 for it in artifact.trials] == [True, False]
    assert (artifact.status, report.parts["colour"].artifacts[0].precision) == ("passed", "fp32")
    assert artifact.notes[0].startswith("colour is FP32, because with main in FP32, colour in INT8")
    assert read_release(tmp_path / "out")["x86-cpu"].manifest.target.precisions[0] == "int8"

    edgefleet.build(spec := chain_project(tmp_path, CROP), ["x86-cpu"], tmp_path / "out")
    first = (tmp_path / "out/x86-cpu/manifest.json").read_bytes()
    assert (parse_manifest(first).precision, parse_manifest(first).parts["colour"].precision) == (
        "mixed",
        "int8",
    )
    report = edgefleet.build(spec, ["intel-cpu", "arm-cpu"], tmp_path / "out")
    assert report.passed, report.remarks
    assert list(read_release(tmp_path / "out")) == ["arm-cpu", "intel-cpu", "x86-cpu"]
    edgefleet.build(spec, ["x86-cpu"], tmp_path / "again", rebuild=True)
    assert (tmp_path / "again/x86-cpu/manifest.json").read_bytes() == first
    edgefleet.build(chain_project(tmp_path, CROP | {"margin": 0.2}), "cpu", tmp_path / "out")
    assert list(read_release(tmp_path / "out")) == ["cpu"]  # Other steps make another release.


@pytest.mark.slow
def test_a_tiled_detector_is_checked_and_scored_on_tiles(tmp_path):
    small = {"size": 320, "patch": 12, "classes": lambda colour: "patch"}
    write_scenes(tmp_path / "wide", range(6), **small)
    data = {"evaluation": "wide/instances.json"}
    with pytest.raises(InputError, match="finds nothing"):
        edgefleet.build(chain_project(tmp_path, data=data), "cpu", tmp_path / "out")
    spec = chain_project(tmp_path, {"kind": "tile"}, data=data)
    report = edgefleet.build(spec, "cpu", tmp_path / "out")
    assert report.artifacts[0].score == 100
    assert report.parts["main"].reference.score > 50  # Among them are whole pictures.
    assert not [it for it in report.remarks if "idle step" in it]


@pytest.mark.slow
def test_python_steps_serve_tensors_and_their_own_fields_stay_on_the_builder(tmp_path):
    (tmp_path / "steps.py").write_text(
        "def step(arrays): return {name: -it for name, it in arrays.items()}"
    )
    edgefleet.build(spec := sensor_project(tmp_path), "cpu", tmp_path / "plain")
    assert edgefleet.build(with_steps(spec, BEFORE), "x86-cpu", tmp_path / "out").passed
    given = sensor_inputs(1, 7)
    got = edgefleet.Pipeline.open(tmp_path / "out", allow_code=True).predict(given)
    plain = edgefleet.Pipeline.open(tmp_path / "plain").predict({k: -v for k, v in given.items()})
    assert got[0].values == pytest.approx(plain[0].values, abs=0.2)

    code = "def step(found): return [it | {'plate': 'AB12CDE'} for it in found]"
    embedding = {"task": "embedding", "labels": None}
    release = build_chain(tmp_path / "chain", "1", CROP, AFTER, code=code, part=embedding)
    (found,) = edgefleet.Pipeline.open(release, allow_code=True).predict(scene(("red", BOX)))
    assert np.linalg.norm(found.extra["colour"]) == pytest.approx(1, abs=1e-4)
    recorded = (release / "cpu/answers.json").read_text()
    assert [it in recorded for it in ("patch", "AB12CDE", "colour")] == [True, False, False]


@pytest.mark.slow
def test_a_step_that_no_device_could_prove_is_refused_and_one_of_a_fixed_size_is_not(tmp_path):
    code = "import uuid\ndef step(found): return [it | {'id': uuid.uuid4().hex} for it in found]"
    with pytest.raises(InputError, match="different answers to the same input"):
        build_chain(tmp_path, "1", AFTER, code=code)
    code = "import numpy\ndef step(it): return it * numpy.ones((128, 128, 1), 'uint8')"
    release = build_chain(tmp_path, "1", BEFORE, code=code)
    assert edgefleet.Pipeline.open(release, allow_code=True).predict(scene(("red", BOX)))


@pytest.mark.slow
def test_a_target_that_would_need_two_runtimes_is_refused(tmp_path, test_data):
    source = str(test_data / "models/mobilenet_v1_0.25_224_float.tflite")
    part = {"source": source, "labels": None, "input": {"range": [-1, 1]}}
    report = edgefleet.build(chain_project(tmp_path, CROP, part=part), "cpu", tmp_path / "out")
    assert "main needs onnxruntime, colour needs litert" in report.artifacts[0].reason
    assert sorted(it.name for it in (tmp_path / "out").iterdir()) == ["report.html", "report.json"]


@pytest.mark.slow
def test_the_code_that_was_checked_ships_even_if_it_is_edited_meanwhile(tmp_path):
    spec = chain_project(tmp_path, AFTER, code=(code := "def step(found): return found"))

    def edit(step):
        if step.subject == "cpu":
            (tmp_path / "steps.py").write_text("def step(found): return []")

    edgefleet.build(spec, "cpu", tmp_path / "out", progress=edit)
    assert (tmp_path / "out/cpu/code/steps.py").read_text() == code


@pytest.mark.slow
def test_a_step_before_a_model_of_text_gets_and_gives_a_string(tmp_path):
    (tmp_path / "steps.py").write_text("def step(text): return ' '.join(text.split()[:2])")
    edgefleet.build(
        with_steps(text_project(tmp_path, "classification"), BEFORE), "cpu", tmp_path / "out"
    )
    pipeline = edgefleet.Pipeline.open(tmp_path / "out", allow_code=True)
    alone, words = pipeline.program.main, ["fine", "quiet", "smoke", "leak", "hot"]
    assert pipeline.predict(" ".join(words)) == alone.predict(" ".join(words[:2]))
    assert pipeline.predict(" ".join(words)) != alone.predict(" ".join(words))


@pytest.mark.parametrize(
    ("name", "steps"),
    [("chain", "model crop"), ("tiling", "tile"), ("python_step", "python model python")],
)
def test_the_examples_have_their_steps_in_order(name, steps):
    path = PROJECT / "examples" / name / "model.toml"
    assert [it.kind for it in read_steps(read_spec(path), path).steps] == steps.split()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return chain_project(tmp_path_factory.mktemp("project"), code="def step(it): return it.x")


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([{"kind": "tiles"}], "Did you mean tile"),
        ([{"part": "colour.toml"}], "needs a `kind`"),
        ([{"kind": "tile", "overlap": 20}], "steps.overlap"),
        ([CROP | {"label": ["patch"]}], "Did you mean labels"),
        ([CROP | {"labels": ["pach"]}], "no class 'pach' to crop. Did you mean patch"),
        ([CROP | {"labels": ["other"]}], "finds nothing to crop for 'colour'"),
        ([CROP | {"part": "colour.onnx"}], "edgefleet init"),
        ([CROP | {"part": "model.toml"}], "cannot have steps"),
        ([CROP | {"name": "score"}], "is taken"),
        ([CROP, {"kind": "tile"}], "`tile` comes too late"),
        ([AFTER, BEFORE], "comes too late"),
        ([{"kind": "python", "function": "steps.py:step"}], "either before"),
        ([AFTER | {"after": "steps.py"}], "FILE.py:FUNCTION"),
        ([AFTER | {"after": "steps.py:other"}], "no function or class 'other'"),
        ([AFTER, CROP], r"png: The step steps.py:step failed at line 1, with AttributeError"),
    ],
)
def test_a_wrong_step_is_named_with_its_mend(project, tmp_path, steps, said):
    shutil.copytree(project.parent, tmp_path / "project")
    with pytest.raises(InputError, match=said):
        open_chain(with_steps(tmp_path / "project/model.toml", *steps), tmp_path, Progress())
