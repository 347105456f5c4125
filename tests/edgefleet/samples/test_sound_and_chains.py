"""Sounds, and a chain's pictures, go from the field into a build and a comparison."""

import json
from functools import partial

import pytest

import edgefleet
from edgefleet.samples import building
from edgefleet_builder.chains.opening import open_chain
from edgefleet_builder.cluster.packed_job import pack, unpack
from edgefleet_builder.progress import Progress
from edgefleet_targets.tasks import Prediction
from tests.builder.models import LABELS
from tests.support import chains, sounds
from tests.support.samples import Sender

pytestmark = pytest.mark.slow
FLEET = {"calibration": "fleet:", "evaluation": "fleet:"}


@pytest.fixture
def sender(site, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    chains.skip_timing(monkeypatch)
    return Sender(site, labels={"site": "north"})


def _publish(client, spec, out):
    report = edgefleet.build(spec, ["cpu"], out, client=client)
    assert report.passed, report.remarks
    client.publish(out)
    return report


def test_sounds_are_exported_labelled_and_built_on(sender, tmp_path):
    client = sender.site.client
    _publish(client, sounds.pitch_project(tmp_path, version="1"), tmp_path / "1")
    truths, fields = {}, {"model": "test", "input_kind": "sound", "suffix": ".wav"}
    for n in range(48):
        label = sounds.LABELS[n % 4]
        data = sounds.wav((label, 0.5 + n / 1000))
        truths[sender.send(data, predictions=(Prediction(0, "hum", 0.6),), **fields).id] = label
    edgefleet.export_samples(client, "test", out := tmp_path / "out")
    tasks = json.loads((out / "prelabels/label-studio.json").read_text())
    for task in tasks:
        file = out / task["data"]["audio"].partition("?d=")[2]
        assert file.read_bytes() == client.sample_file("test", file.stem)
        task["annotations"] = [{"result": [{"value": {"choices": [truths[file.stem]]}}]}]
    (tmp_path / "studio.json").write_text(json.dumps(tasks))
    assert edgefleet.import_labels(client, "test", tmp_path / "studio.json")["labelled"] == 48

    done = edgefleet.export_samples(client, "test", out)
    assert {it.stem: it.parent.name for it in out.rglob("*.wav")} == truths
    for version, data in (("2", FLEET), ("3", dict.fromkeys(FLEET, "out"))):
        spec = sounds.pitch_project(tmp_path, version=version, data=data)
        found = _publish(client, spec, tmp_path / version).reference
        assert (found.samples, found.score) == (done["validation"] + done["test"], 100)
    (north,) = edgefleet.compare_sites(client, "test:1", "test:2")["sites"]
    assert (north["samples"], north["old"], north["new"]) == (found.samples, 1, 1)
    client.delete_samples("test", everything=True)
    assert edgefleet.compare_sites(client, "test:1", "test:2")["sites"] == []
    assert not [*(tmp_path / "cache/samples").rglob("*.wav")]


def test_a_chain_builds_on_the_field_and_keeps_no_answer(sender, tmp_path):
    client = sender.site.client
    _publish(client, chains.chain_project(tmp_path, chains.CROP, version="1"), tmp_path / "1")
    for n in range(48):
        box = (x := n % 7 * 12, y := n // 7 * 12, x + 40, y + 40)
        truth = (Prediction(0, "patch", 1, box),)
        sender.send(chains.scene((LABELS[n % 4], box)), model="test", task="detection", truth=truth)
    held_out = [it for it in client.samples("test") if it["split"] != "train"]
    spec = chains.chain_project(tmp_path, chains.CROP, version="2", data=FLEET)
    assert _publish(client, spec, tmp_path / "2").data["evaluation"].samples == len(held_out)
    assert [*(tmp_path / "1").rglob("answers.json")]
    assert not [*(tmp_path / "2").rglob("answers.json")]
    found = edgefleet.compare_sites(client, "test:1", "test:2")
    (north,) = found["sites"]
    assert (north["samples"], north["new"] > 0.9) == (len(held_out), True)

    (scratch := tmp_path / "scratch").mkdir()
    chain = open_chain(spec, scratch, Progress(), fetch=partial(building._fetch, client, None))
    for name, job in chain.models.items():  # As a Ray node gets them.
        on_node = unpack(pack(job, lambda it: it), lambda it: it, tmp_path / f"node-{name}")
        assert (on_node.keeps_answers, on_node.data_used) == (False, job.data_used)
