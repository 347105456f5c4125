"""A model's record on a device, at any point of an update."""

from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.lifecycle import Event, ModelState
from edgefleet_ota.assignment import Choice, Order
from edgefleet_ota.messages import Installed, Problem

BAD = Problem("errors", "It failed.")


def installed(version):
    return Installed(version, "cpu", version * 64)


def ordered(model, version, attempt=None, withdrawn=(), **more):
    order = Order(attempt or int(version), version, (Choice("cpu", version * 64),), **more)
    return lifecycle.ordered(model, order, withdrawn)


def after(*versions, **more):
    """With each version installed in turn, and the last on trial."""
    model = ModelState()
    for version in versions:
        model = lifecycle.step(ordered(model, version, **more), Event.FETCHED)
        model = lifecycle.switched(model, installed(version), None)
    return model
