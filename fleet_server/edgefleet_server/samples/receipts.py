"""Takes the samples that follow a field report, and gives the receipts that a bundle takes back."""

from sqlmodel import col, select

from edgefleet_ota.field_report import SignedSample, verify_sample
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.samples import keeping
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.samples import SampleReceipt

# Each takes up to 36 bytes, of the 1 MiB that a bundle has for a device. The latest are given:
# a device leaves out of its reports what it has had a receipt for.
MAX_RECEIPTS = 20_000


def import_sample(fleet: Fleet, signed: SignedSample) -> bool:
    """Stores a sample, and says whether it was news."""
    with fleet.read() as work:
        device = keeping.require_sharing(work.db.get(Device, signed.device))
        # Only a clock that could be right says how long the file has travelled.
        travelled = work.now - signed.clock if device.enrolled <= signed.clock <= work.now else 0
    sample = verify_sample(signed, device.public_key)

    def note(work: Work) -> None:
        earlier = work.db.get(SampleReceipt, (device.id, sample.id))
        revision = max(sample.revision, earlier.revision if earlier else 0)
        work.db.merge(
            SampleReceipt(device=device.id, own_id=sample.id, revision=revision, at=work.now)
        )

    return keeping.keep(fleet, device.id, sample, signed.age + travelled, note)


def for_bundle(work: Work, device: str) -> dict[str, int]:
    query = select(SampleReceipt.own_id, SampleReceipt.revision).filter_by(device=device)
    return dict(
        work.db.exec(query.order_by(col(SampleReceipt.at).desc()).limit(MAX_RECEIPTS)).all()
    )
