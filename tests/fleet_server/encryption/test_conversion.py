"""A plain server is given a passphrase."""

import shutil
from contextlib import closing, suppress

import pytest

from edgefleet_common.errors import EdgefleetError
from edgefleet_common.key_wrapping import WrongPassphraseError
from edgefleet_common.lock import InUseError
from edgefleet_common.passphrases import NoPassphraseError
from edgefleet_server.fleet import Fleet
from edgefleet_server.maintenance import encrypting
from edgefleet_server.maintenance.backup import back_up
from edgefleet_server.settings import load_settings
from edgefleet_server.store import data_key
from tests.support.power import PowerCuts, unpack
from tests.support.valuables import PASSPHRASE, Valuables

pytestmark = pytest.mark.usefixtures("quick_passphrases")


@pytest.fixture
def site(open_site):
    return open_site(database="sqlite")


def contents(folder, vault):
    with closing(Fleet(folder, load_settings(folder, {}, vault), vault=vault)) as fleet:
        blobs, samples = fleet.blobs, fleet.sample_files
        files = {it: blobs.read(it) for it in blobs.listing()}
        return fleet.keys.read_all(), files, {it: samples.read(it) for it in samples.names()}


@pytest.mark.parametrize("step", [25, pytest.param(1, marks=pytest.mark.slow)])
def test_a_power_cut_at_any_write_loses_nothing(site, tmp_path, monkeypatch, step):
    valuables = Valuables(site)
    only_in_the_database = {"answer", "webhook secret", "webhook address"}
    assert valuables.found_under(site.data) == valuables.traces.keys() - only_in_the_database
    with pytest.raises(InUseError):
        encrypting.set_passphrase(site.data, None, PASSPHRASE)
    site.stop()
    before = contents(site.data, data_key.open_vault(site.data, None))
    with monkeypatch.context() as patch, closing(PowerCuts(site.data, patch)) as cuts:
        encrypting.set_passphrase(site.data, None, PASSPHRASE)
    assert len(cuts.images) > 2 * sum(map(len, before))

    for image in cuts.images[::step]:
        folder = unpack(image, tmp_path / "cut")
        if data_key.is_encrypted(folder):
            with pytest.raises(NoPassphraseError):
                encrypting.unlock_or_encrypt(folder, None, {})
            if data_key.read(folder, PASSPHRASE).is_converting:
                with pytest.raises(EdgefleetError, match="only partly encrypted"):
                    back_up(folder, tmp_path / "backup", PASSPHRASE)
        else:
            assert contents(folder, encrypting.unlock_or_encrypt(folder, None, {})) == before
        assert contents(folder, encrypting.unlock_or_encrypt(folder, PASSPHRASE, {})) == before
        assert valuables.found_under(folder) == set()
        shutil.rmtree(folder)
    site.passphrase = PASSPHRASE
    site.start()
    valuables.check_served_by(site, tmp_path / "downloaded")


@pytest.mark.slow
def test_a_power_cut_leaves_the_old_passphrase_or_the_new(open_site, tmp_path, monkeypatch):
    (site := open_site(passphrase=PASSPHRASE)).stop()
    key, opened_by = data_key.read(site.data, PASSPHRASE), []
    with monkeypatch.context() as patch, closing(PowerCuts(site.data, patch)) as cuts:
        encrypting.set_passphrase(site.data, PASSPHRASE, "another")
    for number, image in enumerate(cuts.images):
        for passphrase in (PASSPHRASE, "another"):
            with suppress(WrongPassphraseError):
                assert data_key.read(unpack(image, tmp_path / str(number)), passphrase) == key
                opened_by.append(passphrase)
    assert (len(opened_by), opened_by[0], opened_by[-1]) == (
        len(cuts.images),
        PASSPHRASE,
        "another",
    )


@pytest.mark.slow
def test_without_room_it_does_not_begin(site, monkeypatch):
    site.stop()
    with monkeypatch.context() as patch:
        patch.setattr(encrypting, "MIN_BYTES", 2**60)
        with pytest.raises(EdgefleetError, match="MB free"):
            encrypting.set_passphrase(site.data, None, PASSPHRASE)
    site.start()


def test_the_database_that_a_move_left_behind_is_erased(site):
    site.stop()
    (left := site.data / "fleet.db.moved").write_bytes(b"It may hold a webhook's secret.")
    encrypting.set_passphrase(site.data, None, PASSPHRASE)
    assert not left.exists()
