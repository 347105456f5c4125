import json
import shutil

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

import edgefleet
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import digest_of_file
from tests.support.processes import OPERATOR, call
from tests.support.releases import make_release

VALIDATOR = JsonStrictValidator(SchemaVersion.V1_6)


def test_the_bill_is_valid_and_names_all_that_went_in(release, tmp_path):
    call(OPERATOR, "release", "sbom", release, "--out", tmp_path / "bom.json")
    bom = json.loads(text := (tmp_path / "bom.json").read_text())
    assert VALIDATOR.validate_str(text) is None
    assert bom == edgefleet.release_sbom(release)
    parts = {it["bom-ref"]: it for it in bom["components"]}
    needs = {it["ref"]: [parts[ref] for ref in it["dependsOn"]] for it in bom["dependencies"]}
    assert [it["name"] for it in needs["release"]] == ["test/arm-cpu", "test/cpu", "test/jetson"]
    source, *others = needs["artifact:arm-cpu"]
    assert source["hashes"][0]["content"] == digest_of_file(release.parent / "model.onnx")
    assert [it["name"] for it in others] == ["calibration data", "evaluation data", "onnxruntime"]
    assert [it["properties"][0]["value"] for it in others] == ["40", "80", "1.16"]
    for file in parts["artifact:arm-cpu"]["components"]:
        assert file["hashes"][0]["content"] == digest_of_file(release / file["name"])
    tools = {it["name"] for it in bom["metadata"]["tools"]["components"]}
    assert tools >= {"edgefleet", "onnxruntime"}
    assert str(release.parent) not in text


def test_a_manifest_that_records_no_origin_still_gives_a_valid_bill(tmp_path):
    bom = edgefleet.release_sbom(make_release(tmp_path, "1", targets=("cpu", "x86-cpu")))
    assert VALIDATOR.validate_str(json.dumps(bom)) is None


def test_no_bill_is_written_for_a_changed_file(release, tmp_path):
    (shutil.copytree(release, tmp_path / "copy") / "cpu/labels.txt").write_text("other")
    with pytest.raises(TamperedError):
        edgefleet.release_sbom(tmp_path / "copy")
