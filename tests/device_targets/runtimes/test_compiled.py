"""Compiled caches, with OpenVINO's real one."""

import pytest

from edgefleet_builder import build
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.release import read_release
from edgefleet_targets.runtimes.open_vino import version
from tests.builder.models import classifier, classifier_project


@pytest.fixture
def artifact(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "builds"))

    def make(flaw=None):
        build(classifier_project(tmp_path, classifier(flaw)), ["intel-cpu"], tmp_path / str(flaw))
        return read_release(tmp_path / str(flaw))["intel-cpu"]

    return make


def prove(artifact, cache):
    pipeline, _ = artifact.open(on_cpu=True, cache=cache)
    check_known_answers(artifact.manifest.known_answers, pipeline, artifact.release)
    return {blob: blob.stat().st_mtime_ns for blob in cache.glob(f"*/openvino-{version()}/*.blob")}


def test_a_cache_is_reused_and_belongs_to_one_artifact_and_runtime_version(artifact, tmp_path):
    first, cache = artifact(), tmp_path / "compiled"
    blobs = prove(first, cache)
    assert len(blobs) == 1
    assert prove(first, cache) == blobs
    assert len({blob.parent for blob in prove(artifact("dead"), cache)}) == 2


@pytest.mark.slow
def test_a_damaged_cache_is_compiled_again(artifact, tmp_path):
    built, cache = artifact(), tmp_path / "compiled"
    (blob,) = prove(built, cache)
    whole = blob.read_bytes()
    middle = len(whole) // 3
    blob.chmod(0o644)
    blob.write_bytes(damaged := whole[:middle] + b"\x7f" * 9000 + whole[middle + 9000 :])
    assert list(prove(built, cache)) == [blob]
    assert blob.read_bytes() != damaged
