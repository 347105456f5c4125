"""Samples arrive piece by piece, are stored once, and keep their labels and splits."""

import io
import math
import time
from contextlib import closing
from itertools import takewhile

import av
import httpx
import msgspec
import pytest
from msgspec.structs import replace
from PIL import Image

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_server.errors import StoreError
from edgefleet_server.intake import samples
from edgefleet_server.samples import keeping, scenes
from edgefleet_targets.tasks import Prediction
from tests.support.releases import MODEL
from tests.support.samples import Sender, make_sample, scene
from tests.support.site import Site

GREEN, BLUE = (Prediction(1, "green", 1),), (Prediction(2, "blue", 1),)


def size_of(sample):
    return len(msgspec.msgpack.encode(sample))


def test_an_upload_outlasts_the_server_and_is_stored_once(site):
    one, sample = Sender(site, labels={"site": "north"}), make_sample(scene(1, (400, 300)))
    assert one.piece(sample, 0, 0).stored.size == 0
    assert one.piece(make_sample(scene(2)), 0, 50).stored.size == 50
    assert [one.piece(sample, 0, 900).stored.size for _ in range(2)] == [900, 900]
    assert len(list((site.data / "samples/.partial").glob("*/*"))) == 1
    site.stop()
    site.start()
    assert (one.piece(sample, 0, 0).stored.size, site.client.samples(MODEL)) == (900, [])
    assert [one.piece(sample, 900).stored.size for _ in range(2)] == [size_of(sample)] * 2
    assert list((site.data / "samples/.partial").glob("*/*")) == []
    [found] = site.client.samples(MODEL)
    assert (found["id"], found["device"], found["site"]) == (sample.id, "one", "north")
    assert (found["width"], found["height"], found["label"]) == (400, 300, None)
    assert site.client.sample_file(MODEL, sample.id) == sample.data

    two = Sender(site, "two")
    two.send(scene(3), id=sample.id)
    assert [it["site"] for it in site.client.samples(MODEL)] == ["two", "north"]
    assert site.client.sample_file(MODEL, sample.id) == sample.data


def test_refusals_say_why_and_store_nothing(open_site):
    site = open_site(sample_quota=200_000)
    one, sample = Sender(site, labels={"timezone": "Asia/Tokyo"}), make_sample(scene(1))
    assert "shares its inputs" in Sender(site, "closed", shares=False).piece(sample).stored.refusal
    revoked = Sender(site, "revoked")
    site.client.revoke_device("revoked")
    assert "not in its fleet" in revoked.piece(sample).stored.refusal
    hour = time.gmtime().tm_hour
    around = [f"{(hour + it - 1) % 24}:00-{(hour + it + 2) % 24}:00" for it in (0, 9)]
    assert "in Asia/Tokyo" in one.piece(sample, 0, 0, windows=around[:1]).stored.refusal
    broken = make_sample(scene(1), predictions=(Prediction(0, "red", math.nan),))
    assert "malformed" in one.piece(broken).stored.refusal
    assert "quota of 0.2 MB" in one.piece(make_sample(bytes(300_000)), 0, 0).stored.refusal
    assert (site.client.samples(MODEL), site.alerts()) == ([], ["samples_refused"])
    assert one.piece(sample, windows=around[1:]).stored.size == size_of(sample)
    assert site.alerts() == []


def test_a_later_label_from_the_device_does_not_undo_a_persons(site):
    site.publish("1")
    one, client = Sender(site), site.client
    sample = replace(one.send(scene(1)), data=None)

    def said():
        it = client.sample(MODEL, sample.id)
        return it["label"][0]["label"], it["label_source"], it["labelled_by"], it["disputed"]

    one.piece(replace(sample, revision=2, truth=GREEN, labelled_by="till"))
    one.piece(replace(sample, revision=1, truth=BLUE))
    assert said() == ("green", "device", "till", False)
    given = client.label_sample(MODEL, sample.id, [{"label": "blue"}], tool="CVAT")
    assert (given["label"][0]["index"], given["label_tool"]) == (2, "CVAT")
    one.piece(replace(sample, revision=3, truth=BLUE))
    assert said() == ("blue", "import", "token:admin", False)
    one.piece(replace(sample, revision=4, truth=GREEN))
    assert said() == ("blue", "import", "token:admin", True)
    assert len(client.samples(MODEL, state="disputed", class_name="blue")) == 1
    client.label_sample(MODEL, sample.id, None)
    assert said() == ("green", "device", "", False)
    for wrong in ({"label": ""}, {"label": "red", "box": [200, 0, 300, 9]}, {"label": 1}):
        with pytest.raises(InputError, match=sample.id):
            client.label_sample(MODEL, sample.id, [wrong])
    assert one.piece(replace(sample, id="0" * 16, revision=1, truth=BLUE)).send_data


def test_a_scene_keeps_one_split_across_devices_light_and_restarts(site, monkeypatch):
    monkeypatch.setattr(scenes, "CANDIDATES", 3)
    one, two = Sender(site), Sender(site, "two")
    first = [one.send(scene(seed)).id for seed in range(20)]
    before = {it["id"]: it["split"] for it in site.client.samples(MODEL)}
    site.server.fleet.sketches.clear()
    dark = [two.send(scene(seed, (640, 480), 0.4, "JPEG")).id for seed in range(20)]
    found = {it["id"]: it for it in site.client.each_sample(MODEL, at_once=7)}
    assert [found[it]["scene"] for it in dark] == [found[it]["scene"] for it in first]
    assert len({it["scene"] for it in found.values()}) == 20
    assert before == {it: found[it]["split"] for it in first}
    assert len(set(before.values())) > 1


def test_a_fixed_cameras_moments_are_scenes_of_their_own(site, test_data):
    one, site.skew = Sender(site), 1000
    with av.open(test_data / "video/visitors.mp4") as video:
        frames = video.decode(video=0)
        wanted = {0, 1, 7, 19, 24, 44, 52, 61, 69}  # Seconds. It is empty in the first two.
        for frame in takewhile(lambda it: it.time < 70, frames):
            if int(frame.time) in wanted:
                wanted.remove(int(frame.time))
                frame.to_image(width=192, height=108).save(file := io.BytesIO(), "JPEG")
                one.send(file.getvalue(), suffix=".jpg")
    found = [it["scene"] for it in site.client.samples(MODEL)]
    assert (found[-1], len(set(found))) == (found[-2], 8)

    age = site.server.fleet.clock() % 60 + 30  # The middle of a minute.
    for number, (camera, more) in enumerate([("a", 0), ("a", 5), ("a", 60), ("b", 0), (None, 0)]):
        heard = make_sample(bytes([number]), model="ears", input_kind="sound", camera=camera)
        one.piece(heard, age=age + more)
    found = [it["scene"] for it in site.client.samples("ears")]
    assert (found[-1], len(set(found))) == (found[-2], 4)


def test_samples_need_their_permission_and_are_served_inert(site):
    one = Sender(site)
    page = one.send(b"<script>alert(1)</script>", suffix=".html")
    turned, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.open(io.BytesIO(scene(1, (800, 400)))).save(turned, "JPEG", exif=exif)
    photo = one.send(turned.getvalue(), suffix=".jpg")
    assert site.client.sample(MODEL, page.id)["state"] == "rejected"
    assert site.client.sample(MODEL, photo.id)["width"] == 400
    base = f"{site.client.url}/api/v1/models/{MODEL}/samples"
    with httpx.Client(base_url=base, headers={"Authorization": f"Bearer {site.token}"}) as http:
        assert http.get(f"{page.id}/file").headers["content-type"] == "application/octet-stream"
        assert Image.open(io.BytesIO(http.get(f"{photo.id}/picture").content)).size == (160, 320)

    def holder(name, role, **options):
        return Client(site.client.url, site.client.create_api_token(name, role, **options)["token"])

    with holder("ci", "operator") as without, holder("eyes", "viewer", samples=True) as viewer:
        with pytest.raises(EdgefleetError, match="permission for samples"):
            without.sample_file(MODEL, photo.id)
        for _ in range(3):
            viewer.sample_file(MODEL, viewer.samples(MODEL)[0]["id"])
        viewer.samples(MODEL, export=True, site="one")
        with pytest.raises(EdgefleetError, match="is a viewer"):
            viewer.reject_samples(MODEL, [photo.id])
    assert [it["sentence"] for it in site.client.audit(who="token:eyes")] == [
        "The token eyes exported 2 samples of colours, with site=one.",
        "The token eyes downloaded samples of colours.",
        "The token eyes looked at samples of colours.",
    ]


def test_only_so_many_devices_send_at_once(site, monkeypatch):
    monkeypatch.setattr(samples, "MAX_SENDERS", 1)
    one, two, sample = Sender(site), Sender(site, "two"), make_sample(scene(1))
    one.intake = two.intake = samples.SampleIntake(site.server.fleet)
    assert one.piece(sample, 0, 0).stored.refusal is None
    assert "wait their turn" in two.piece(sample, 0, 0).stored.refusal
    assert one.piece(sample).stored.size == size_of(sample)
    assert two.piece(sample, 0, 0).stored.refusal is None


def test_a_failed_commit_is_not_acknowledged_and_costs_no_second_upload(site, monkeypatch):
    one, sample = Sender(site), make_sample(scene(1))

    def fail(*_):
        raise StoreError("The database is away.")

    with monkeypatch.context() as patch:
        patch.setattr(keeping, "resolve", fail)
        stored = one.piece(sample).stored
    assert (stored.size, "database" in stored.refusal, site.client.samples(MODEL)) == (0, True, [])
    assert one.piece(sample, 0, 0).stored.size == size_of(sample)
    assert site.client.sample_file(MODEL, sample.id) == sample.data


def test_samples_leave_room_on_a_small_disk(small_disk):
    with closing(Site(small_disk)) as site:
        one, sent = Sender(site), []
        for seed in range(16):
            sample = make_sample(bytes([seed]) * 2**20, input_kind="tensors", suffix=".bin")
            if refusal := one.piece(sample).stored.refusal:
                break
            sent.append(sample)
        assert "too full" in refusal
        assert (
            [site.client.sample_file(MODEL, it.id) for it in sent] == [it.data for it in sent] != []
        )
        assert httpx.get(f"{site.client.url}/healthz").status_code == 200
        site.client.delete_samples(MODEL, everything=True)
        assert one.piece(sample).stored.size == size_of(sample)
