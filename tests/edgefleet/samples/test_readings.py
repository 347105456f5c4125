"""Samples that are no pictures, and whose truths are no classes, go round the same loop."""

import json

import pytest

import edgefleet
from edgefleet_targets.tasks import Prediction
from edgefleet_targets.tasks.anomaly import verdict
from tests.builder.pumps import COLUMNS, MEAN, STD, fault_project, power_project, readings
from tests.support.samples import Sender


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "project"), [("regression", power_project), ("anomaly", fault_project)]
)
def test_readings_from_the_field_build_and_compare(site, tmp_path, monkeypatch, task, project):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    client, sender = site.client, Sender(site, labels={"site": "north"})

    def build(version, data=None):
        scaling = {"mean": MEAN.tolist(), "std": STD.tolist()} if task == "anomaly" else {}
        changes = {"data": data, "rows": {"columns": COLUMNS, **scaling}} if data else {}
        spec = project(tmp_path, version=version, **changes)
        report = edgefleet.build(spec, ["cpu"], tmp_path / version, client=client)
        client.publish(tmp_path / version)
        return report

    first = build("1")
    rows, power, flags = readings(80, 9, faulty=0.3 * (task == "anomaly"))
    for row, watts, flag in zip(rows.tolist(), power.tolist(), flags.tolist(), strict=True):
        truth = (
            verdict(0, flag) if task == "anomaly" else Prediction(0, "values", 1, values=(watts,))
        )
        data = json.dumps(dict(zip(COLUMNS, row, strict=True))).encode()
        sender.send(
            data, model="test", task=task, input_kind="rows", suffix=".json", truth=(truth,)
        )
    done = edgefleet.export_samples(client, "test", tmp_path / "out")
    assert edgefleet.import_labels(client, "test", tmp_path / "out")["unchanged"] == len(rows)
    for version, place in (("2", "fleet:"), ("3", "out")):
        found = build(version, {"calibration": place, "evaluation": place}).reference
        assert found.samples == done["validation"] + done["test"]
        assert found.metric == first.reference.metric
        assert found.score == pytest.approx(first.reference.score, abs=10)
    (north,) = edgefleet.compare_sites(client, "test:1", "test:2")["sites"]
    assert (north["samples"], north["verdict"] != "worse", north["new"] > 0.7) == (
        found.samples,
        True,
        True,
    )
