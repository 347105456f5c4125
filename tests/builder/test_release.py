"""The release's folder, the cache and the report."""

import json
import os
import re
import sys

import pytest

from edgefleet_builder import build
from edgefleet_builder.search import Search
from edgefleet_common.errors import InputError
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_ota.formats import decode, digest_of_file
from edgefleet_ota.release import read_release
from tests.builder.environments import new_cache, run
from tests.builder.models import classifier, classifier_project
from tests.support.chains import skip_timing


def contents(release):
    files = (path for path in release.glob("*/**/*") if path.is_file())
    return {str(path.relative_to(release)): digest_of_file(path) for path in files}


def searched(spec, out, **options):
    steps = []
    build(spec, ["arm-cpu"], out, progress=steps.append, **options)
    return any(step.activity == "calibrating" for step in steps)


@pytest.mark.slow
def test_the_same_inputs_give_the_same_bytes_in_another_process(classifier_release, tmp_path):
    release, _ = classifier_release
    (tmp_path / "cache").mkdir()
    environment = {"EDGEFLEET_CACHE": new_cache(tmp_path / "cache"), "PYTHONHASHSEED": "7"}
    command = ["build", classifier_project(tmp_path), "--out", tmp_path / "out", "--target"]
    targets = sorted(read_release(release), reverse=True)
    run(sys.executable, "-m", "edgefleet", *command, *targets, env=os.environ | environment)
    assert contents(tmp_path / "out") == contents(release)


@pytest.mark.slow
def test_a_rebuild_does_only_what_changed(tmp_path):
    spec, out = classifier_project(tmp_path), tmp_path / "out"
    assert searched(spec, out)
    first = contents(out)
    assert not searched(spec, out)
    assert contents(out) == first
    assert searched(spec, out, rebuild=True)
    assert not searched(classifier_project(tmp_path, version="2"), tmp_path / "other")
    assert read_release(tmp_path / "other")["arm-cpu"].manifest.version == "2"
    next(tmp_path.glob("calibration/*")).unlink()
    assert searched(spec, tmp_path / "third")


def test_the_source_goes_with_a_quantised_artifact_as_its_reserve(tmp_path, site, monkeypatch):
    skip_timing(monkeypatch)
    report = build(classifier_project(tmp_path, reserve=None), ["arm-cpu"], out := tmp_path / "out")
    assert [it.target for it in report.artifacts] == list(read_release(out)) == ["arm-cpu"]
    (reserve,) = read_release(out / ".reserve").values()
    assert reserve.manifest.model_files[0].sha256 == reserve.manifest.source_sha256
    reserve.prove(reserve.open_program(on_cpu=True, threads=1)[0])

    site.enrol("x86")
    for _ in range(2):
        published = site.client.publish(out)
        assert [it["target"] for it in published["artifacts"]] == ["arm-cpu"]
        assert published["reserve"]["bytes"] == report.reserve_bytes
    (device,) = site.client.preview_rollout(f"{report.name}:{report.version}")["devices"]
    assert "needs aarch64" in device["reason"]  # The reserve reaches no device by itself.

    build(classifier_project(tmp_path, version="2", reserve=None), ["cpu"], out)
    assert not (out / ".reserve").exists()


@pytest.mark.slow
def test_no_artifact_of_a_sealed_release_is_left_open(tmp_path, monkeypatch):
    def are_sealed(targets, **spec):
        build(classifier_project(tmp_path, reserve=None, **spec), targets, out := tmp_path / "out")
        paths = out.glob("**/manifest.json")
        return {it.parent.name: "sealed" in json.loads(it.read_text())["requires"] for it in paths}

    skip_timing(monkeypatch)
    assert not any(are_sealed(["cpu", "arm-cpu"]).values())
    assert are_sealed(["arm-cpu"], sealed=True) == {"arm-cpu": True, "cpu-float": True}


@pytest.mark.slow
def test_a_source_that_is_large_or_private_is_no_reserve(tmp_path, monkeypatch):
    def has_reserve(reserve=None):
        report = build(classifier_project(tmp_path, reserve=reserve), ["arm-cpu"], tmp_path / "out")
        assert (tmp_path / "out/.reserve").exists() == bool(report.reserve_bytes)
        return bool(report.reserve_bytes)

    skip_timing(monkeypatch)
    assert [has_reserve(), has_reserve(reserve=False)] == [True, False]
    monkeypatch.setattr("edgefleet_builder.reserve.MOST_BYTES", 1000)
    assert not has_reserve()


@pytest.mark.slow
def test_a_damaged_cache_is_built_again(tmp_path, cache):
    spec = classifier_project(tmp_path)
    searched(spec, tmp_path / "a")
    for file in cache.glob("builds/*/files/model.onnx"):
        file.write_bytes(b"damaged")
    assert searched(spec, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.slow
def test_targets_share_calibration_and_sensitivity(tmp_path):
    steps, spec = [], classifier_project(tmp_path, classifier("outlier"))
    build(spec, ["arm-cpu", "x86-cpu", "intel-npu"], tmp_path / "out", progress=steps.append)
    heavy = {s.subject for s in steps if re.search("calibrating|sensitivity", s.activity)}
    assert heavy == {"arm-cpu"}


@pytest.mark.slow
def test_a_target_can_be_added_and_a_new_version_replaces_only_the_old(tmp_path):
    spec, out = classifier_project(tmp_path), tmp_path / "out"
    build(spec, ["cpu"], out)
    (out / "notes.txt").write_text("mine")
    build(spec, ["arm-cpu"], out)
    assert sorted(read_release(out)) == ["arm-cpu", "cpu"]
    build(classifier_project(tmp_path, version="2"), ["cpu"], out)
    assert {name: a.manifest.version for name, a in read_release(out).items()} == {"cpu": "2"}
    assert (out / "notes.txt").read_text() == "mine"


def test_a_folder_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "out/cpu").mkdir(parents=True)
    with pytest.raises(InputError, match="is not an artifact"):
        build(classifier_project(tmp_path), ["cpu"], tmp_path / "out")


@pytest.mark.slow
def test_an_interrupted_build_leaves_the_earlier_release_whole(tmp_path, monkeypatch):
    out, search = tmp_path / "out", Search.run
    build(classifier_project(tmp_path), ["cpu"], out)
    before = contents(out)

    def interrupt(self, previous):
        if self.backend.target.name == "arm-cpu":
            raise KeyboardInterrupt
        return search(self, previous)

    monkeypatch.setattr(Search, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(classifier_project(tmp_path, version="2"), ["cpu", "arm-cpu"], out)
    assert contents(out) == before


def test_the_report_gives_each_figure_with_its_method(classifier_release):
    report = json.loads((classifier_release[0] / "report.json").read_text())
    assert (report["format"], report["reference"]["metric"]) == (1, "top-1")
    for artifact in report["artifacts"]:
        speed = artifact["performance"]
        assert artifact["interval"][0] <= artifact["drop"] <= artifact["interval"][1]
        assert 0 < speed["p50_ms"] <= speed["p95_ms"] <= speed["p99_ms"]
        assert speed["memory_bytes"] > 0
        assert all(text.startswith("on ") for text in (artifact["method"], speed["method"]))
    assert list(report["reference"]["performance"]["throughput"]) == ["1", "4", "8"]


@pytest.mark.slow
def test_the_page_stands_alone_and_shows_a_layers_name_as_text(tmp_path):
    model = classifier("outlier")
    next(node for node in model.graph.node if node.name == "conv3").name = "<script>conv3"
    build(classifier_project(tmp_path, model), ["arm-cpu"], tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;conv3" in page
    assert not re.search(r"<script|<link|src=(?!.data:)|href=|url\(", page)
    assert page.count("<figure>") == 4


def test_recorded_answers_go_to_the_server_and_to_no_device(classifier_release):
    for artifact in read_release(classifier_release[0]).values():
        manifest, file = artifact.manifest, artifact.manifest.recorded_answers
        assert (file in manifest.published_files, file in manifest.files) == (True, False)
        recorded = decode((artifact.release / file.path).read_bytes(), RecordedAnswers, "answers")
        right = [it.answer[0].label == it.truth[0].label for it in recorded.samples.values()]
        assert (len(right), 100 * sum(right) / 80) == (80, manifest.scores.score)
