"""Installs an offline bundle, through the same checks as an order from the server."""

import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from edgefleet_agent.decisions.lifecycle import ModelState, Phase
from edgefleet_agent.device import Device
from edgefleet_agent.samples.store import StoreError
from edgefleet_agent.update.fetcher import UpdateSource
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.bundle import check_validity, open_bundle
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Installed
from edgefleet_ota.trust.client import refresh_root
from edgefleet_ota.trust.envelope import Validity, open_envelope


def install_bundle(device: Device, file: Path | BinaryIO) -> tuple[str, Installed]:
    device.keystore.require()
    identity = device.keystore.identity
    with open_bundle(file, identity.device, identity.key) as bundle:
        entry = bundle.entry_for(identity.device)
        trust = device.keystore.update_trust(lambda trust: refresh_root(trust, bundle))
        validity = open_envelope(bundle.index.validity, trust.fleet, Validity)
        check_validity(validity, trust.time, time.time())
        if device.journal.state.retired:
            raise EdgefleetError("This device was retired. Enrol it again first.")
        orders = device.accept(entry.assignment).assignment.models
        models = {name for name, it in orders.items() if not it.remove} - {AGENT}
        if entry.settings:
            device.accept_settings(entry.settings)
        source = UpdateSource(bundle, lambda *_: validity.issued, is_a_bundle=True)
        for name in sorted(models):
            device.model(name).installer.install_bundle(source)
    if entry.receipt:
        device.spool.forget_through(entry.receipt.through)
    with suppress(StoreError):  # They then only come with the next report too.
        device.samples.store.note_sent(entry.samples)
    name = bundle.index.name
    model = device.journal.state.models.get(name, ModelState())
    return name, _outcome(model, name, bundle.index.version)


def _outcome(model: ModelState, name: str, version: str) -> Installed:
    if model.phase is Phase.SHADOWING and model.staged:
        return model.staged
    if model.current is None or model.current.version != version:
        reason = model.failure.message if model.failure else "It is no longer wanted here."
        raise EdgefleetError(f"{name}:{version} is not installed. {reason}")
    if model.repair_failure:
        raise EdgefleetError(f"{name} does not load. {model.repair_failure.message}")
    return model.current
