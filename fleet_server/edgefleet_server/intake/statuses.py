"""Takes in what a device says it has, and works out what it should be told."""

from msgspec.structs import replace

from edgefleet_ota.assignment import Order
from edgefleet_ota.field_report import FieldReport, SignedReport, verify_report
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import Desired, Goodbye, Status
from edgefleet_server.alerting.alerts import raise_alert
from edgefleet_server.commands import queue
from edgefleet_server.device_settings import documents
from edgefleet_server.devices import assignments, connections
from edgefleet_server.errors import DeniedError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.governance import audit
from edgefleet_server.intake import clones, enrolment, telemetry
from edgefleet_server.monitoring import device_alerts
from edgefleet_server.rollouts import audience, moves, reconciler, sweeps
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.trust import renewal, repository

MISSED_HEARTBEATS = 3
GRACE_SECONDS = 5
FORGET_CLONES_AFTER_SECONDS = 3600  # Of silence from the original. The copy may then take over.
# All that a heartbeat reads of a device.
COLUMNS = (
    *(Device.name, Device.revoked, Device.approved, Device.authority, Device.certificate_expires),
    *(Device.status, Device.sightings, Device.last_seen, Device.online_until, Device.missed),
    *(Device.hello_digest, Device.sequence, Device.issued, Device.benchmark),
    *(Device.bytes_per_second, Device.labels, Device.granted, Device.pins, Device.courses),
    *(Device.settings_serial, Device.has_commands, Device.retiring),
)


def handle_status(work: Work, device_id: str, status: Status) -> Desired | None:
    device = work.db.get(Device, device_id)
    if device is None and status.hello is None:  # It may be known to a server that was lost.
        return Desired(root_version=0, send_hello=True)
    if device is None and status.hello:
        device = enrolment.adopt(work, device_id, status.hello)
    if device is None or device.revoked:
        return None
    match _identify(work, device, status):
        case clones.Verdict.LATE:
            return None
        case clones.Verdict.CLONE:
            message = "Two agents use this identity, so its state folder was copied. Empty the "
            raise_alert(work, "cloned", f"{message}copy's folder, and enrol it anew.", device)
            return Desired(root_version=0, stand_down=status.instance)
    connections.note_status(work, device)
    device.online_until = work.now + MISSED_HEARTBEATS * status.heartbeat_seconds + GRACE_SECONDS
    device_alerts.note_return(work, device)
    renewal.supersede_lost_roots(work, *status.root)
    _take(work, device, status)
    return None if device.revoked else desired(work, device)


def handle_goodbye(work: Work, device: Device, goodbye: Goodbye) -> None:
    """Marks a device offline, unless a newer connection of its has reported since."""
    if device.status and device.status.connection == goodbye.connection:
        connections.note_goodbye(work, device, goodbye.cause)
        device.online_until = 0


def desired(work: Work, device: Device) -> Desired:
    trust, status = repository.trust(work), device.status
    assert status is not None
    # An assignment that rests on outdated capabilities could cost a download for nothing.
    send_hello = status.hello_digest != device.hello_digest
    behind = device.sequence > 0 and status.serial < (trust.fleet.epoch, device.sequence)
    has_settings = documents.is_behind(device)
    return Desired(
        root_version=trust.root_version,
        assignment=assignments.current(work, device) if behind and not send_hello else None,
        settings=documents.signed(work, device) if has_settings and not send_hello else None,
        command=queue.signed(work, device) if device.has_commands else None,
        send_hello=send_hello,
        renew_certificate=enrolment.needs_certificate(work, device),
    )


def import_report(work: Work, signed: SignedReport) -> tuple[Device, int]:
    """Takes in a report from a site with no network. Returns the device, and how many were new."""
    device = work.db.get(Device, signed.device)
    if device is None and (
        hello := decode(bytes(signed.report), FieldReport, "report").status.hello
    ):
        device = enrolment.adopt(work, signed.device, hello)  # Undone if the signature fails.
    if device is None:
        raise UnknownError("The report is from a device that is not in this fleet.")
    if device.revoked:
        raise DeniedError(f"The report is from {device.name}, which was revoked.")
    report = verify_report(signed, device.public_key)
    # Only a clock that could be right says how long the file has travelled.
    written = report.clock if device.enrolled <= report.clock <= work.now else work.now
    added = telemetry.store(work, [(device, report.telemetry)], written)
    held = device.status.serial if device.status else (0, 0)
    if report.status.serial > held or (
        report.status.serial == held and written + 1 >= (device.last_seen or 0)
    ):
        _take(work, device, report.status)
        device.last_seen = written
    if report.telemetry.records:
        device.imported_through = report.telemetry.records[-1].id
    return device, added


def _identify(work: Work, device: Device, status: Status) -> clones.Verdict:
    silent = work.now - (device.last_seen or 0) > FORGET_CLONES_AFTER_SECONDS
    speaking = device.status.instance if device.status else None
    seen = () if silent else device.sightings
    device.sightings, verdict = clones.identify_run(seen, status.instance, status.counter, speaking)
    return verdict


def _take(work: Work, device: Device, status: Status) -> None:
    before = device.status
    device.status, device.last_seen = replace(status, hello=None), work.now
    if greeted := bool(status.hello and status.hello_digest != device.hello_digest):
        assert status.hello
        device.hello = replace(status.hello, certificate="")
        device.hello_digest = status.hello_digest
        assignments.reconsider(work, device)
    _follow_settings_and_commands(work, device, before, greeted=greeted)
    if status.retired:  # Also if the order was lost with a server, since a wipe is for good.
        device.retiring = True
        audience.revoke(work, device)
        audit.record(work, f"device:{device.name}", "wipe", device.name, device.id)
        return
    if greeted or before is None or before.refusal != status.refusal:
        reconciler.reconcile_all(work, device)
    else:
        models = {*before.models, *status.models}
        changed = {it for it in models if before.models.get(it) != status.models.get(it)}
        if before.connection != status.connection:  # It must not be sent an outdated order.
            changed.update(sweeps.under_way(work), moves.missed(work, status))
        for model in sorted(changed):
            reconciler.reconcile(work, device, model)
    if before and (before.serial, before.models) == (status.serial, status.models):
        return
    device_alerts.watch_fallbacks(work, device, before)
    _stop_orphaned_installs(work, device, status)
    if status.serial[1] > device.sequence and status.serial[1] <= device.issued:
        assignments.advance(work, device)  # A bundle overtook an assignment that it never got.


def _follow_settings_and_commands(
    work: Work, device: Device, before: Status | None, *, greeted: bool
) -> None:
    assert device.status
    if greeted or before is None:  # Its own file may hold other keys now.
        documents.refresh(work, device)
    if before is None or before.settings != device.status.settings:
        documents.note_progress(work, device)
    if device.has_commands:
        queue.note_status(work, device)


def _stop_orphaned_installs(work: Work, device: Device, status: Status) -> None:
    """Cancels installs that were ordered before a restore, as no rollout watches them."""
    for name, model in status.models.items():
        busy = model.phase in ("fetching", "proving", "shadowing")
        if busy and (not model.serving or model.serving.version != model.wanted):
            restored, ordered = (
                renewal.last_restoration(work),
                assignments.intent_of(work, device, name),
            )
            if restored and not ordered and model.attempt < int(restored.at):
                assignments.give_order(work, device, name, Order(0), None)
