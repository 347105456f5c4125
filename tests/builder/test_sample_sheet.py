"""The report's page shows samples as the model sees them, and stays on the build machine."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.report.cards import CardMaker
from edgefleet_builder.report.sheet import sample_sheet
from edgefleet_ota.formats import digest_of_file
from edgefleet_targets.tasks import Prediction
from tests.builder.models import classifier_project, picture
from tests.builder.text_models import text_project


def job_of(spec):
    return open_job(spec, spec.parent, Progress())


def pixels_of(card):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(card.answers[0].picture))), int)


@pytest.mark.parametrize(("color", "seen"), [("rgb", (200, 70, 50)), ("bgr", (50, 70, 200))])
def test_a_card_shows_the_tensor_and_puts_boxes_where_the_picture_lies(tmp_path, color, seen):
    table = {"resize": "letterbox", "color": color, "mean": [0.1, 0.0, 0.2], "std": 0.9}
    spec = classifier_project(tmp_path, input=table, data={"evaluation": None})
    Image.new("RGB", (96, 48), (200, 70, 50)).save(tmp_path / "calibration/wide.png")
    job = job_of(spec)
    (sample,) = (it for it in job.evaluation.samples if "wide" in it.name)
    card = CardMaker(job)(sample, {"source": [Prediction(0, "red", 0.5, (48, 0, 96, 24))]})
    pixels = pixels_of(card)
    assert np.abs(pixels[200, 80] - seen).max() < 16
    assert np.abs(pixels[10, 160] - 114).max() < 16
    rows, columns = np.nonzero(pixels[..., 1] > 170)  # Of the box, and its name inside it.
    sides = columns.min(), rows.min(), columns.max(), rows.max()
    assert sides == pytest.approx((160, 80, 319, 160), abs=2)


def test_a_wrongly_labelled_sample_is_the_one_disagreement(tmp_path):
    spec = classifier_project(tmp_path)
    Image.fromarray(picture(202)).save(tmp_path / "evaluation/red/stray.png")
    inputs, labels = sample_sheet(job_of(spec), tmp_path / "none", rebuild=False)
    assert (len(inputs.cards), [it.name for it in labels.cards]) == (12, ["stray.png"])
    said = {it.author: it.lines[0].split()[0] for it in labels.cards[0].answers}
    assert said == {"labels": "red", "source": "blue"}


@pytest.mark.slow
def test_an_artifacts_disagreements_come_worst_first(sensor_release):
    folder = sensor_release[0]
    sections = sample_sheet(job_of(folder.parent / "model.toml"), folder, rebuild=False)
    assert sections[1].note.startswith("Not judged")
    (section,) = (it for it in sections if "arm-cpu" in it.title)
    data = np.load(folder.parent / "evaluation.npz")
    source, artifact = (edgefleet.Pipeline.open(folder, it) for it in ("cpu", "arm-cpu"))
    rows = [{name: data[name][at] for name in data} for at in range(80)]
    task = job_of(folder.parent / "model.toml").reference.task
    gaps = [task.distance(source.predict(it), artifact.predict(it)) for it in rows]
    assert section.cards[0].name == f"evaluation.npz#{np.argmax(gaps)}"


def test_texts_show_as_tokens_and_only_on_the_page(tmp_path):
    spec = text_project(tmp_path, "classification")
    with (tmp_path / "evaluation.csv").open("a") as file:
        file.write("Part7 <b> smoke leak part8,calm\n")
    build(spec, ["cpu"], out := tmp_path / "out")
    assert "[CLS] part7 [UNK] [UNK] [UNK] smoke leak part8" in (out / "report.html").read_text()
    others = [it for it in out.rglob("*") if it.is_file() and it.name != "report.html"]
    assert not any(b"smoke leak part8" in it.read_bytes() for it in others)


def test_the_page_is_not_published_bundled_or_exported(classifier_release, site, tmp_path):
    folder = classifier_release[0]
    shown = re.findall(rb"base64,([^\"]+)", (folder / "report.html").read_bytes())
    assert len(shown) >= 12
    site.enrol("one").start()
    site.await_online("one")
    site.client.publish(folder)
    site.client.export("test:1.0.0", tmp_path / "test.bundle")
    edgefleet.export_triton(folder, tmp_path / "triton", target="cpu")
    files = (it for top in (site.folder, tmp_path) for it in top.rglob("*") if it.is_file())
    sent = [it for it in files if not it.name.endswith(("-journal", ".tmp"))]  # They come and go.
    hashes = set(map(digest_of_file, sent))
    assert digest_of_file(folder / "cpu/model.onnx") in hashes
    assert digest_of_file(folder / "report.html") not in hashes
    assert not any(shown[0] in it.read_bytes() for it in (*sent, folder / "report.json"))
