import pytest

from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.key_wrapping import WrongPassphraseError
from edgefleet_common.passphrases import NoPassphraseError
from edgefleet_server.maintenance import backup
from edgefleet_server.store import data_key
from tests.support.valuables import PASSPHRASE, Valuables

pytestmark = pytest.mark.usefixtures("quick_passphrases")


def test_a_backup_gives_nothing_away_and_restores_only_whole(open_site, tmp_path):
    site, out, folder = open_site(passphrase=PASSPHRASE), tmp_path / "backup", tmp_path / "new"
    valuables = Valuables(site)
    valuables.traces |= {"token": site.token.encode(), "database": b"SQLite format"}
    backup.back_up(site.data, out, PASSPHRASE)
    whole = out.read_bytes()
    assert valuables.found_in(whole) == set()
    site.stop()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]

    for data, passphrase, error in [
        (whole, None, NoPassphraseError),
        (whole, "wrong", WrongPassphraseError),
        *(
            (flipped(at), PASSPHRASE, InputError)
            for at in (0, 24, 40, 100, 200, len(whole) - 50_000)
        ),
        *((whole[:end], PASSPHRASE, InputError) for end in (0, 25, 60, 100, 50_000, -1)),
    ]:
        (given := tmp_path / "given").write_bytes(data)
        with pytest.raises(error, match="given"):
            backup.restore(given, folder, passphrase=passphrase)
        assert list(folder.iterdir()) == []
    backup.restore(out, folder, passphrase=PASSPHRASE)
    assert valuables.found_under(folder) == {"token", "database"}
    site.data = folder
    site.start()
    valuables.check_served_by(site, tmp_path / "downloaded")


@pytest.mark.slow
@pytest.mark.parametrize("passphrase", [None, PASSPHRASE])
def test_a_server_is_restored_as_it_was_unless_told_otherwise(open_site, tmp_path, passphrase):
    site, out = open_site(passphrase=passphrase), tmp_path / "backup"
    valuables = Valuables(site)
    with pytest.raises(NoPassphraseError):
        backup.back_up(site.data, out)
    assert not out.exists()
    backup.back_up(site.data, out, passphrase, unencrypted=True)
    site.stop()
    if passphrase:
        with pytest.raises(NoPassphraseError, match="--unencrypted"):
            backup.restore(out, tmp_path / "refused")
    for encrypted in (None, True, False):
        site.data = tmp_path / str(encrypted)
        backup.restore(out, site.data, passphrase="another", encrypted=encrypted)
        expected = bool(passphrase) if encrypted is None else encrypted
        assert bool(valuables.found_under(site.data)) != expected
        site.passphrase = "another" if expected else None
        site.start()
        valuables.check_served_by(site, tmp_path / f"from-{encrypted}")
        site.stop()


@pytest.mark.slow
def test_no_backup_is_kept_of_a_server_that_is_converted_meanwhile(site, tmp_path, monkeypatch):
    site.stop()
    snapshot = backup._snapshot

    def convert_first(*arguments):
        site.passphrase = PASSPHRASE
        site.start()
        snapshot(*arguments)

    monkeypatch.setattr(backup, "_snapshot", convert_first)
    with pytest.raises(EdgefleetError, match="encrypted meanwhile"):
        backup.back_up(site.data, tmp_path / "backup", PASSPHRASE)
    assert (data_key.is_encrypted(site.data), (tmp_path / "backup").exists()) == (True, False)
