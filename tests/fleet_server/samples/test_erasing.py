"""A deleted sample leaves no trace, and a labelled one never goes unannounced."""

import random
import subprocess
import zipfile
from contextlib import closing

import pytest
from msgspec.structs import replace

from edgefleet_common.errors import InputError
from edgefleet_server.api import samples as routes
from edgefleet_server.maintenance import backup, store_locations
from edgefleet_server.samples import erasing
from edgefleet_server.store.tables.samples import SampleKey
from edgefleet_targets.tasks import Prediction
from tests.support.clocks import pass_time
from tests.support.releases import MODEL
from tests.support.samples import Sender, make_sample, scene
from tests.support.site import Site

DAY = 86_400


def send(sender, seed, **fields):
    """Sends a sample, and returns it with the bytes by which it could be recognised."""
    mark, site = f"seen-{seed}-end", sender.site
    sample = sender.send(scene(seed), predictions=(Prediction(0, mark, 0.5),), **fields)
    with site.server.fleet.read() as work:
        number = site.client.sample(sample.model, sample.id)["number"]
        key = work.db.get_one(SampleKey, number).key
    thumbnail = site.server.fleet.sample_files.read(f"{sender.id}-{sample.id}.jpg")
    return sample, [key, sample.data[100:300], thumbnail[700:900]]


def held(site, traces):
    """Those in the server's folder. Another process reads it, to leave SQLite's locks alone."""
    stored = subprocess.run(
        ["find", site.data, "-type", "f", "-exec", "cat", "{}", "+"], capture_output=True
    ).stdout
    return [it for it in traces if it in stored]


def test_erased_samples_leave_no_trace_and_are_not_taken_again(open_site, tmp_path, monkeypatch):
    site = open_site(database="sqlite")
    monkeypatch.setattr(erasing, "AT_ONCE", 4)
    monkeypatch.setattr(routes, "ERASED_AT_ONCE", 8)
    one, two, client = Sender(site), Sender(site, "two"), site.client
    sent = [send(two if seed % 3 else one, seed) for seed in range(45)]
    ones, twos = sent[::3], [it for at, it in enumerate(sent) if at % 3]
    client.label_samples(MODEL, {it.id: [{"label": "x" * 150}] for it, _ in sent[::2]})
    twin = one.send(twos[0][0].data, model="other")
    two.piece(unfinished := make_sample(scene(99)), 0, 900)
    traces = [*(it for _, some in twos[1:] for it in some), unfinished.data[100:300]]
    assert held(site, [*traces, b"seen-1-end"]) == traces

    with pytest.raises(InputError, match="has no sample 'typo'"):
        client.delete_samples(MODEL, [ones[0][0].id, "typo"])
    assert client.delete_samples(MODEL, [])["samples"] == 0
    assert client.delete_samples(MODEL, [ones[0][0].id])["samples"] == 1
    assert client.delete_samples(device="two") == {"samples": 30, "labelled": 15, "left": 0}
    traces += ones[0][1]
    assert held(site, traces) == []
    assert client.sample_file("other", twin.id) == twin.data
    assert client.audit(action="delete_samples")[0]["sentence"].endswith("6 samples from two.")

    again = two.piece(replace(twos[1][0], revision=1, data=None))
    assert (again.stored.refusal, again.send_data) == (None, False)
    one.send(ones[0][0].data, id=ones[0][0].id)
    backup.back_up(site.data, out := tmp_path / "backup.zip", unencrypted=True)
    assert [it for it in traces if it in out.read_bytes()] == []
    with zipfile.ZipFile(out) as archive:
        assert sum(it.endswith(".jpg") for it in archive.namelist()) == 15
    backup.restore(out, tmp_path / "restored/server")
    site.stop()
    with closing(Site(tmp_path / "restored")) as restored:
        found = restored.client.samples(MODEL)
        files = [restored.client.sample_file(MODEL, it["id"]) for it in reversed(found)]
        assert files == [it.data for it, _ in ones[1:]]


@pytest.mark.slow
def test_no_key_outlasts_its_sample_however_the_rows_have_moved(open_site):
    site = open_site(database="sqlite")
    one, chance, client = Sender(site), random.Random(1), site.client
    for n in range(1200):
        said = (Prediction(0, "a secret", 0.9),) * chance.randint(1, 8)
        one.send(
            b'{"text": "a secret %d"}' % n, input_kind="text", suffix=".json", predictions=said
        )
    with site.server.fleet.read() as work:
        keys = {
            it["id"]: work.db.get_one(SampleKey, it["number"]).key for it in client.samples(MODEL)
        }
    for _ in range(5):
        label = [{"label": "a secret"}] * chance.randint(1, 9)
        client.label_samples(MODEL, dict.fromkeys(chance.sample(list(keys), 150), label))
        client.delete_samples(MODEL, gone := chance.sample(list(keys), 240))
        assert held(site, [keys.pop(it) for it in gone]) == []
        assert len(held(site, keys.values())) == len(keys)
    assert held(site, [b"a secret"]) == []


def test_retention_takes_labelled_samples_only_after_a_weeks_notice(site):
    one = Sender(site)
    plain, labelled = (one.send(scene(seed)).id for seed in (1, 2))
    site.client.label_sample(MODEL, labelled, [])
    (files := site.server.fleet.sample_files).write(stray := f"{one.id}-{'0' * 16}", b"a crash")
    assert stray in files.names()

    def left_after(days):
        pass_time(site, days * DAY)
        site.server.housekeeping.tidy()
        return [it["id"] for it in site.client.samples(MODEL)]

    assert left_after(89) == [labelled, plain]
    assert stray not in files.names()
    assert left_after(2) == [labelled]
    fleet = site.server.fleet
    fleet.settings = replace(fleet.settings, labelled_sample_seconds=30 * DAY)
    assert left_after(0) == left_after(6) == [labelled]
    assert "samples_expiring" in site.alerts()
    assert left_after(2) == left_after(0) == []
    assert "samples_expiring" not in site.alerts()


@pytest.mark.slow
def test_samples_move_to_both_engines_and_are_erased_there(open_site, postgres, s3):
    site, stores = open_site(database="sqlite"), postgres.new() | s3.new()
    one = Sender(site)
    first, traces = send(one, 1)
    site.stop()
    store_locations.move(site.data, **stores)
    site.start()
    second = one.send(scene(1, light=0.5))
    found = site.client.samples(MODEL, class_name="red") + site.client.samples(MODEL, max_score=0.5)
    assert [it["id"] for it in found] == [second.id, first.id]
    assert found[0]["scene"] == found[1]["scene"]
    assert site.client.sample_file(MODEL, first.id) == first.data
    assert held(site, traces[2:]) == []
    assert site.client.delete_samples(MODEL, [first.id])["samples"] == 1
    stored = [it for it in s3.keys(stores) if it.startswith("samples/")]
    assert stored == [f"samples/{one.id}-{second.id}{it}" for it in ("", ".jpg")]
    site.stop()
    store_locations.move(site.data, database="sqlite", storage="folder")
    site.start()
    assert site.client.sample_file(MODEL, second.id) == second.data
