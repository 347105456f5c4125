"""The data key, and the stores that use it, with a TPM in software."""

import os

import pytest

from edgefleet_agent.outputs.store import EventStore, NewEvent
from edgefleet_agent.samples.store import SampleStore, StoreError
from edgefleet_agent.state.identity import (
    Identity,
    Keystore,
    identity_record,
    trust_record,
    vault_of,
)
from edgefleet_agent.state.sealing import files
from edgefleet_agent.state.sealing.download import SealedDownload
from edgefleet_agent.state.sealing.tpm import NoAnswerError
from edgefleet_agent.state.sealing.vault import LockedError, Vault
from edgefleet_common.encryption import new_key
from edgefleet_ota.errors import TamperedError, TransferError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.transfer.source import CHUNK_BYTES
from edgefleet_ota.trust.client import Trust
from tests.agent.samples.test_store import add
from tests.support.power import PowerCuts, unpack
from tests.support.releases import MODEL
from tests.support.swtpm import holding


def _new(folder, tpm):
    (vault := Vault(folder, tpm.address)).adopt(*vault.new_key())
    return vault


def _again(folder, address, **options):
    (vault := vault_of(folder, address, **options)).unlock()
    return vault


def test_the_key_outlasts_power_cuts_and_updates_but_not_a_clear(tmp_path, tpm):
    key = _new(tmp_path, tpm).key
    assert not holding(tmp_path, key)
    for _ in range(4):  # This TPM locks out after three, for a key that counts them.
        tpm.cut_power()
        tpm.start()
        tpm.run("pcrextend", f"7:sha256={'1' * 64}").check_returncode()
        assert _again(tmp_path, tpm.address).key == key
    tpm.clear()
    vault = _again(tmp_path, tpm.address)
    assert vault.is_lost
    with pytest.raises(LockedError, match="was cleared"):
        vault.to_store(b"secret")


def test_each_reason_for_having_no_key_is_named(tmp_path, tpm, monkeypatch):
    def reason(address):
        vault = Vault(tmp_path, address)
        assert vault.new_key() is None
        assert not vault.is_lost
        return vault.fault

    assert "No TPM" in str(reason(f"device:{tmp_path}/tpmrm0"))
    with tpm.stalled(), monkeypatch.context() as patch:
        patch.setattr("edgefleet_agent.state.sealing.tpm.COMMAND_SECONDS", 0.1)
        assert isinstance(reason(tpm.address), NoAnswerError)
    tpm.run("changeauth", "-c", "owner", "a password").check_returncode()
    assert "The TPM refused" in str(reason(tpm.address))
    tpm.cut_power()
    assert isinstance(reason(tpm.address), NoAnswerError)
    monkeypatch.setenv("PATH", "")
    assert "tpm2-tools" in str(reason(tpm.address))


@pytest.mark.slow
def test_no_power_cut_while_sealing_loses_the_identity(tmp_path, tpm, monkeypatch):
    (folder := tmp_path / "device").mkdir()
    identity_record(folder).save(Identity(name="one", labels={}, key="the key", device="1"))
    trust_record(folder).save(Trust("{}"))
    cuts = PowerCuts(folder, monkeypatch)
    Keystore(folder, _new(folder, tpm), required=True).convert()
    monkeypatch.undo()
    cuts.close()
    assert len(cuts.images) > 4
    for number, image in enumerate(cuts.images):
        vault = _again(after := unpack(image, tmp_path / str(number)), tpm.address)
        keystore = Keystore(after, vault if vault.has_key else _new(after, tpm), required=True)
        keystore.convert()
        assert keystore.identity.key == "the key"
        assert not holding(after, b"the key")

    for path in folder.glob("sealing.*"):
        path.unlink()
    assert _again(folder, tpm.address).is_lost


def test_samples_and_pictures_are_sealed_kept_while_locked_and_made_plain_again(tmp_path, tpm):
    def stores(vault):
        return SampleStore(tmp_path, pytest.fail, vault), EventStore(tmp_path, vault=vault)

    def keep(samples, events):
        events.add([NewEvent({"camera": "door"}, data := b"a face" + os.urandom(9000), 10**6)])
        return add(samples, data), data

    def check(samples, events):
        for number, (name, data) in enumerate(kept, 1):
            assert samples.get(MODEL, name).data == events.picture(number) == data

    kept = [keep(*stores(Vault(tmp_path)))]
    assert holding(tmp_path, b"a face") == ["events.db", "samples.db"]
    kept.append(keep(*(sealing := stores(_new(tmp_path, tpm)))))
    check(*sealing)
    for store in sealing:
        store.convert()
    assert not holding(tmp_path, b"a face", kept[0][1][-50:])

    samples, events = stores(_again(tmp_path, "none"))
    for attempt in (lambda: samples.get(MODEL, kept[0][0]), lambda: keep(samples, events)):
        with pytest.raises(StoreError, match="No TPM"):
            attempt()
    assert len(events.after(0, 10)) == 3
    assert not holding(tmp_path, b"a face")

    check(*stores(_again(tmp_path, tpm.address)))
    for store in stores(_again(tmp_path, tpm.address, is_wanted=False)):
        store.convert()
    check(*stores(_again(tmp_path, "none")))


def test_a_sealed_file_that_is_damaged_or_swapped_is_refused(tmp_path, tpm):
    vault, data, path = _new(tmp_path, tpm), os.urandom(100_000), tmp_path / "model"
    path.write_bytes(data)
    files.convert(path, vault, sealed=True, sha256=digest_of(data))
    assert b"".join(files.plain_blocks(path, vault, digest_of(data))) == data
    with pytest.raises(TamperedError):
        list(files.plain_blocks(path, vault, digest_of(b"another")))
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:50_000] + bytes(9) + whole[50_009:], b"?" + whole[1:], b""):
        path.write_bytes(damaged)
        with pytest.raises(TamperedError, match="model is damaged"):
            list(files.plain_blocks(path, vault, digest_of(data)))


def test_a_sealed_download_resumes_from_its_last_whole_chunk(tmp_path):
    data, offsets = os.urandom(5 * CHUNK_BYTES + 7), []

    class Source:
        def stream(self, name, offset=0):
            offsets.append(offset)
            for at in range(offset, len(data), CHUNK_BYTES):
                if at == 3 * CHUNK_BYTES and len(offsets) == 1:
                    raise TransferError("Cut off.")
                yield data[at : at + CHUNK_BYTES]

    download = SealedDownload(tmp_path, digest_of(data), new_key())
    with pytest.raises(TransferError):
        download.complete(Source(), len(data))
    assert not holding(tmp_path, data[:32])
    os.truncate(download.path, download.path.stat().st_size - 5)
    download.complete(Source(), len(data))
    assert (offsets, b"".join(download.blocks())) == ([0, 2 * CHUNK_BYTES], data)
