"""`init`, `build` and `run`, as a user types them."""

from pathlib import Path

import pytest
from PIL import Image, ImageStat

import edgefleet
from edgefleet.cli.predict import run
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import TamperedError
from tests.builder.models import classifier, classifier_project, picture
from tests.support.processes import OPERATOR, call, call_json


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return classifier_project(tmp_path)


def test_from_a_model_to_answers(project):
    project.unlink()
    call(OPERATOR, "init", "model.onnx", "--data", "evaluation", "--labels", "labels.txt")
    assert "already exists" in call(OPERATOR, "init", "model.onnx", status=2).stderr
    text = project.read_text().replace('calibration = "evaluation"', 'calibration = "calibration"')
    project.write_text(text)
    command = [
        "build",
        "model.toml",
        "--target",
        "cpu",
        "arm-cpu",
        "--target=jetson",
        "--out",
        "out",
    ]
    report = call_json(OPERATOR, *command)
    assert (report["name"], report["version"]) == ("model", "1.0.0")
    assert report["reference"].keys() >= {"metric", "score"}
    assert {
        a["target"]: (a["status"], a["precision"], a["score"], a["drop"])
        for a in report["artifacts"]
    } == {
        "cpu": ("passed", "fp32", 100, 0),
        "arm-cpu": ("passed", "int8", 100, 0),
        "jetson": ("passed", "int8", 100, 0),
    }
    shown = call(OPERATOR, *command).stdout
    assert all(text in shown for text in ("arm-cpu", "passed", "stand-in", "out/report.html"))
    files = ["./evaluation/red/0.png", "evaluation//blue/2.png"]
    answers = call_json(OPERATOR, "run", "out", "--target", "jetson", *files)
    assert [(a["file"], a["predictions"][0]["label"]) for a in answers] == list(
        zip(files, ["red", "blue"], strict=True)
    )
    assert "blue" in call(OPERATOR, "run", "out", files[1]).stdout
    for arguments, message in (
        (["labels.txt"], "labels.txt: This is not a picture"),
        (["gone.png"], "Cannot read gone.png"),
        (["--target", "x86-cpu", files[0]], "only arm-cpu, cpu, jetson"),
    ):
        assert message in call(OPERATOR, "run", "out", *arguments, status=2).stderr


@pytest.mark.slow
def test_a_refusal_exits_with_1_and_wrong_input_with_2(tmp_path):
    classifier_project(tmp_path, classifier("outlier"))
    (tmp_path / "board.toml").write_text(
        'extends = "arm-cpu"\nname = "board"\nprecisions = ["int8"]'
    )
    command = ["build", "model.toml", "--out", "out", "--target"]
    assert (
        call_json(OPERATOR, *command, "board.toml", status=1)["artifacts"][0]["status"] == "refused"
    )
    assert "Did you mean jetson?" in call(OPERATOR, *command, "jetsn", status=2).stderr
    assert "holds no release" in call(OPERATOR, "run", "out", "labels.txt", status=2).stderr


@pytest.mark.slow
def test_python_opens_the_artifact_for_this_machine_and_refuses_a_changed_one(tmp_path):
    assert edgefleet.build("model.toml", targets=["cpu", "jetson"], out="release/").passed
    pipeline = edgefleet.Pipeline.open("release/")
    assert (pipeline.target, pipeline.predict(picture(1))[0].label) == ("cpu", "green")
    (tmp_path / "release/cpu/labels.txt").write_text("a\nb\nc\nd\n")
    with pytest.raises(TamperedError, match=r"labels\.txt"):
        edgefleet.Pipeline.open("release/")


@pytest.mark.slow
def test_run_draws_into_a_file_or_a_folder_and_never_over_an_input(tmp_path):
    edgefleet.build("model.toml", targets=["cpu"], out="release/")
    files = [sorted(Path("evaluation", it).iterdir())[0] for it in ("red", "blue")]
    files[1] = files[1].rename(files[1].with_name(files[0].name))

    def draw(out, *given):
        run(Path("release"), list(map(str, given)), draw=Path(out))

    draw("one.jpg", files[0])
    assert (Image.open("one.jpg").format, Image.open("one.jpg").width) == ("JPEG", 480)
    draw("drawn", *files)
    reds = [ImageStat.Stat(Image.open(it)).mean[0] for it in sorted(Path("drawn").iterdir())]
    assert reds[0] < reds[1]  # The second of one name has a number, and sorts first.
    for out, given, message in (
        (files[0], files[:1], "is an input"),
        (files[0].parent, files, "is an input"),
        ("one.png", files, "give --draw a folder"),
        ("one.svg", files[:1], r"\.png or \.jpg"),
    ):
        with pytest.raises(InputError, match=message):
            draw(out, *given)
