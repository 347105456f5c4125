"""Stores a sample: its files first, and then its rows, so that no row lacks its file."""

import shutil
from collections.abc import Callable
from contextlib import suppress

import msgspec
from sqlmodel import col, func, select

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.errors import MalformedError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.samples import OtherAnswer, Sample
from edgefleet_server.alerting.alerts import raise_alert, resolve
from edgefleet_server.devices.labels import site_of
from edgefleet_server.errors import ConflictError, DeniedError, StoreError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.samples import contents, labels, scenes
from edgefleet_server.samples.contents import Content
from edgefleet_server.samples.previews import Preview, preview_of
from edgefleet_server.store.disk import MIN_BYTES
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.samples import ErasedSample, StoredSample
from edgefleet_targets.tasks import Predictions

NO_ROOM = "samples_refused"  # An alert's code.
RESERVE_BYTES, RESERVE_SHARE = 10**9, 0.1  # The smaller stays free for statuses and releases.


class NoRoomError(ConflictError):
    code = "no_room"


class LostError(EdgefleetError):
    """Only a label came, and the server does not have its sample."""


def require_sharing(device: Device | None) -> Device:
    if device is None or device.revoked or device.retiring or not device.approved:
        raise DeniedError("The server takes no samples from a device that is not in its fleet.")
    if not device.hello.settings.share_inputs:
        raise DeniedError("The server has not heard that this device shares its inputs.")
    return device


def used_bytes(work: Work) -> int:
    return int(work.db.exec(select(func.sum(StoredSample.charge))).one() or 0)


def require_disk(fleet: Fleet, size: int) -> None:
    disk = shutil.disk_usage(fleet.sample_files.folder)
    if disk.free - size < max(2 * MIN_BYTES, min(RESERVE_BYTES, RESERVE_SHARE * disk.total)):
        raise _no_room(fleet, "The server's disk is too full for samples. Make room on it.")


def require_room(fleet: Fleet, size: int) -> None:
    require_disk(fleet, size)
    with fleet.read() as work:
        used, quota = used_bytes(work), fleet.settings.sample_quota
    if used + size > quota:
        raise _no_room(
            fleet,
            f"The server's quota of {quota / 1e6:,.6g} MB for samples is used up. "
            "Run `edgefleet sample delete`, or raise the server's --sample-quota.",
        )


def keep(
    fleet: Fleet,
    device_id: str,
    sample: Sample,
    age: float = 0,
    also: Callable[[Work], object] = lambda work: None,
) -> bool:
    """Stores a sample or its later label durably, and says whether that was news.

    `also` runs in the same transaction, even for a repeat.
    """
    _require_storable(sample)
    with fleet.sample_files.changing():
        with fleet.read() as work:
            require_sharing(work.db.get(Device, device_id))
            is_known = bool(
                _stored(work, device_id, sample)
                or work.db.get(ErasedSample, (device_id, sample.id))
            )
        if not is_known:
            _add(fleet, device_id, sample, age, also)
            return True
        with fleet.write(devices=[device_id]) as work:
            also(work)
            return _relabel(work, device_id, sample)


def _add(
    fleet: Fleet, device_id: str, sample: Sample, age: float, also: Callable[[Work], object]
) -> None:
    if (data := sample.data) is None:
        raise LostError(f"Only a label came for the sample {sample.id}, which the server lacks.")
    require_room(fleet, len(data))
    preview = preview_of(data, sample.input_kind, sample.suffix)
    content = _content(sample, data, preview)
    with fleet.read() as work:
        sketches = fleet.sketches[sample.model]
        scene = scenes.scene_of(work, sketches, sample.model, content.sha256, preview.fingerprint)
        device = work.db.get_one(Device, device_id)
        if 0 < age < work.now - device.enrolled:  # Or else its clock was wrong.
            scene = scene or scenes.moment_of(device_id, sample, work.now - age)
        row = _row(work, device, sample, age, scene or content.sha256[:16])
    # If the rest fails, the device sends it again, or else tidying finds files with no row.
    fleet.sample_files.write(row.file, data)
    if preview.thumbnail:
        fleet.sample_files.write(row.thumbnail, preview.thumbnail)
    with fleet.write(devices=[device_id]) as work:
        require_sharing(work.db.get(Device, device_id))
        labels.take_from_device(work, row, content, sample)
        if preview.is_damaged:
            labels.give(work, row, content, None, labels.Giver(labels.SERVER), rejected=True)
        contents.add(work, row, content, preview.fingerprint)
        resolve(work, NO_ROOM)
        also(work)


def _relabel(work: Work, device_id: str, sample: Sample) -> bool:
    if (row := _stored(work, device_id, sample)) is None:
        return False
    ((_, content),) = contents.load(work, StoredSample.number == row.number)
    if is_newer := sample.revision > content.revision:
        labels.take_from_device(work, row, content, sample)
        contents.save(work, row, content)
    return is_newer


def _stored(work: Work, device_id: str, sample: Sample) -> StoredSample | None:
    return work.db.exec(select(StoredSample).filter_by(device=device_id, own_id=sample.id)).first()


def _row(work: Work, device: Device, sample: Sample, age: float, scene: str) -> StoredSample:
    public = sample.id
    while work.db.exec(select(StoredSample.number).filter_by(id=public)).first():
        public = digest_of(f"{device.id}{public}".encode())[:16]
    first = next((it.score for it in sample.predictions[:1] if it.values is None), None)
    return StoredSample(
        id=public,
        model=sample.model,
        device=device.id,
        own_id=sample.id,
        site=site_of(device),
        version=sample.version,
        rule=sample.rule,
        taken=max(work.now - age, min(device.enrolled, work.now)),
        received=work.now,
        score=first if sample.sureness is None else sample.sureness,
        scene=scene,
        split=scenes.split_of(scene),
    )


def _content(sample: Sample, data: bytes, preview: Preview) -> Content:
    return Content(
        width=preview.width,
        height=preview.height,
        excerpt=preview.excerpt,
        sha256=digest_of(data),
        size=len(data),
        thumbnail_size=len(preview.thumbnail or b""),
        suffix=sample.suffix,
        task=sample.task,
        input_kind=sample.input_kind,
        camera=sample.camera,
        limits=sample.limits[:8],
        predictions=sample.predictions,
        other=sample.other,
    )


def _require_storable(sample: Sample) -> None:
    """Refuses what MessagePack can say and JSON cannot, such as NaN. It could not be read back."""
    said = (sample.predictions, sample.truth or (), sample.other, sample.sureness or 0.0)
    try:
        kind = tuple[Predictions, Predictions, OtherAnswer | None, float]
        msgspec.json.decode(msgspec.json.encode(said), type=kind)
    except (msgspec.MsgspecError, TypeError, RecursionError) as error:
        raise MalformedError(f"The sample's answers are malformed: {error}.") from error


def _no_room(fleet: Fleet, message: str) -> NoRoomError:
    """Raises the alert, unless it says so already, and returns the error."""
    is_open = select(Alert.message).where(Alert.code == NO_ROOM, col(Alert.resolved).is_(None))
    with suppress(StoreError):  # The disk may be too full for that too.
        with fleet.read() as work:
            is_news = message not in work.db.exec(is_open).all()
        if is_news:
            with fleet.write() as work:
                raise_alert(work, NO_ROOM, message, subject="server", lasting=True)
    return NoRoomError(message)
