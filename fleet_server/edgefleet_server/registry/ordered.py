"""Records each artifact that a device is ordered to run. `permits` opens its files by that."""

from edgefleet_ota.assignment import Order
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.registry import Permit


def record(work: Work, device_id: str, model: str, order: Order) -> None:
    """Call it for every order that is signed or stored. It costs no query of its own."""
    for choice in order.choices:
        row = {"device": device_id, "model": model, "version": order.version}
        work.to_insert.setdefault(Permit, []).append(row | {"manifest": choice.manifest})
