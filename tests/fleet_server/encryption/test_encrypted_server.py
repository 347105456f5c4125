"""What an encrypted server leaves on its disk and in its bucket, and what it refuses."""

import io
import random
import shutil
from contextlib import suppress

import pytest
from sqlmodel import select

from edgefleet_common.errors import EdgefleetError
from edgefleet_common.key_wrapping import WrongPassphraseError
from edgefleet_common.passphrases import NoPassphraseError
from edgefleet_ota.formats import digest_of_file
from edgefleet_server.commands import uploads
from edgefleet_server.errors import DamagedError
from edgefleet_server.maintenance.backup import back_up, restore
from edgefleet_server.maintenance.encrypting import set_passphrase
from edgefleet_server.maintenance.store_locations import move
from edgefleet_server.store import partial_files
from edgefleet_server.store.bucket import Bucket
from edgefleet_server.store.tables.registry import Delta
from edgefleet_server.store.tables.remote import DeviceCommand
from edgefleet_server.vault import Vault
from tests.support.engines import BUCKET, PASSWORD
from tests.support.releases import MODEL
from tests.support.samples import scene
from tests.support.valuables import PASSPHRASE, Valuables
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick_passphrases")


@pytest.fixture
def site(open_site):
    return open_site(passphrase=PASSPHRASE, database="sqlite")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_fleet_is_served_and_nothing_on_the_disk_gives_it_away(site, tmp_path):
    valuables, agent, fleet = Valuables(site), site.add(), site.server.fleet
    assert site.roll_out("1", select={"name": "one"})["state"] == "completed"
    site.publish("2", ballast=100_000, input_name="picture")
    site.roll_out("2", select={"name": "one"}, accept_changes=True)
    agent.await_version("2")
    site.client.diagnose_device("one", tmp_path / "diagnosis")
    with fleet.read() as work:
        assert work.db.exec(select(Delta).where(Delta.base != "")).one().size < 10_000
        upload = uploads.result(fleet, work.db.exec(select(DeviceCommand)).one())
    valuables.traces["upload"] = upload[100:200]
    with fleet.blobs.draft_of(io.BytesIO(valuables.model.read_bytes())):
        assert valuables.found_under(site.data) == set()
    valuables.check_served_by(site, tmp_path / "downloaded")
    assert valuables.sender.piece(valuables.unfinished, 900).stored.refusal is None
    assert site.client.sample_file(MODEL, valuables.unfinished.id) == valuables.unfinished.data


def test_it_starts_only_with_its_passphrase_which_can_be_changed(site, tmp_path):
    valuables = Valuables(site)

    def stored():
        return {it: it.read_bytes() for it in site.data.glob("[fks]*/[!.]*")}

    before = stored()
    with pytest.raises(WrongPassphraseError):
        set_passphrase(site.data, "wrong", "another")
    set_passphrase(site.data, PASSPHRASE, "another")
    assert [it.name for it, data in stored().items() if before[it] != data] == ["data.key"]
    site.stop()
    for site.passphrase, error in ((None, NoPassphraseError), (PASSPHRASE, WrongPassphraseError)):
        with pytest.raises(error):
            site.start()
    lock = (site.data / "keys/data.key").rename(tmp_path / "data.key")
    for site.passphrase in (None, "another"):
        with pytest.raises(EdgefleetError, match=r"data\.key is missing"):
            site.start()
    lock.rename(site.data / "keys/data.key")
    site.start()
    valuables.check_served_by(site, tmp_path / "downloaded")


def test_a_file_that_is_swapped_or_damaged_is_refused(site, tmp_path):
    valuables, fleet = Valuables(site), site.server.fleet
    sample, model = valuables.sample, site.data / "files" / digest_of_file(valuables.model)
    (thumbnail,) = site.data.glob("samples/*.jpg")
    for swapped in (sample.data, thumbnail.read_bytes()):
        thumbnail.with_suffix("").write_bytes(swapped)
        with pytest.raises(EdgefleetError, match="did not write it"):
            site.client.sample_file(MODEL, sample.id)
    site.client.delete_samples(MODEL, [sample.id])

    (out := tmp_path / "backup").write_bytes(b"the last good one")
    for spoil in (lambda: shutil.copy(valuables.model, model), lambda: flip(model, 50_000)):
        spoil()
        with pytest.raises(EdgefleetError, match="damaged"):
            site.client.download(f"{MODEL}:1", tmp_path / "downloaded")
        with pytest.raises(DamagedError, match=f"{model.name}.*No backup was written"):
            back_up(site.data, out, PASSPHRASE)
        assert out.read_bytes() == b"the last good one"
        site.publish("1", ballast=100_000)
        assert fleet.blobs.read(model.name) == valuables.model.read_bytes()

    name, pem = next(iter(fleet.keys.read_all().items()))
    site.stop()
    (site.data / "keys" / name).write_bytes(pem)
    with pytest.raises(DamagedError, match=name):
        site.start()


@pytest.mark.slow
def test_a_device_keeps_serving_while_a_file_is_damaged(site):
    agent = site.add()
    site.deploy("1")
    (model,) = site.publish("2", ballast=100_000).glob("cpu/*.onnx")
    flip(site.data / "files" / digest_of_file(model), 50_000)
    rollout = site.start_rollout("2")
    eventually(lambda: site.member(rollout)["reason"])
    assert agent.serves() == "1"


def test_rubbish_after_a_power_cut_never_passes_for_a_piece(tmp_path):
    vault, chance = Vault(bytes(32)), random.Random(0)
    for offset, data, size in ((0, b"abc", 3), (0, b"abc", 3), (9, b"x", 3), (3, b"de", 5)):
        assert partial_files.append(vault, tmp_path / "part", offset, data) == size
    assert partial_files.read(vault, tmp_path / "part") == b"abcde"
    whole = (tmp_path / "part").read_bytes()
    for length in range(0, len(whole), 5):
        for rubbish in (b"", bytes(30), chance.randbytes(30)):
            (tmp_path / "part").write_bytes(whole[:length] + rubbish)
            assert partial_files.read(vault, tmp_path / "part") in (b"", b"abc", b"abcde")


@pytest.mark.slow
def test_a_bucket_and_postgresql_are_converted_backed_up_and_left(
    open_site, postgres, s3, tmp_path, monkeypatch
):
    site = open_site(**(stores := postgres.new() | s3.new()))
    valuables = Valuables(site)
    valuables.traces["password"] = PASSWORD.encode()

    def in_bucket():
        keys = s3.keys(stores).values()
        objects = (s3.client.get_object(Bucket=BUCKET, Key=it)["Body"].read() for it in keys)
        return valuables.found_in(b"".join(objects))

    def empty_the_cache():
        for path in site.data.glob("files/[!.]*"):
            path.unlink()

    assert in_bucket() == {"model", "sample", "thumbnail"}
    assert "password" in valuables.found_under(site.data)
    site.stop()
    site.passphrase, upload, cuts = PASSPHRASE, Bucket.upload, 0

    def upload_and_cut(*arguments):
        upload(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "upload", upload_and_cut)
        for cuts in range(100):  # noqa: B007
            with suppress(KeyboardInterrupt):
                site.start()
                break
    assert cuts == len(s3.keys(stores)) - 1  # All but the one that names the fleet.
    empty_the_cache()
    site.add()
    assert site.roll_out("1", select={"name": "one"})["state"] == "completed"
    valuables.traces["second"] = valuables.sender.send(scene(3)).data[100:300]
    site.publish("2", ballast=100_000, input_name="picture")
    assert in_bucket() | valuables.found_under(site.data) == set()
    assert valuables.found_in(site.stored_text().encode()) == set()
    empty_the_cache()
    back_up(site.data, tmp_path / "backup", PASSPHRASE)
    site.stop()
    move(site.data, PASSPHRASE, database="sqlite", storage="folder")
    restore(tmp_path / "backup", tmp_path / "restored", passphrase=PASSPHRASE)
    for site.data in (site.data, tmp_path / "restored"):  # noqa: B020
        site.start()
        valuables.check_served_by(site, tmp_path / f"from-{site.data.name}")
        assert valuables.found_under(site.data) == set()
        site.stop()
