import json

from edgefleet.simulator.light.models import FILE, Models
from edgefleet_ota.assignment import Assignment, Choice, Order, VerifiedAssignment

# As 0.1.0 wrote it, without the artifacts of the fallbacks.
SAVED = {
    "serial": [0, 2],
    "models": {
        "birds": {
            "phase": "steady",
            "serving": {"version": "2", "target": "cpu", "manifest": "2" * 64},
            "held": ["1"],
            "attempt": 2,
            "wanted": "2",
        }
    },
    "orders": {
        "birds": {
            "attempt": 2,
            "version": "2",
            "choices": [{"target": "cpu", "manifest": "2" * 64}],
        }
    },
    "format": 1,
}


def test_a_light_device_of_the_first_release_comes_back_and_takes_orders(tmp_path):
    (tmp_path / FILE).write_text(json.dumps(SAVED))
    models = Models(tmp_path, None, lambda event: None)
    assert (models.serial, models.statuses["birds"].serving.version) == ((0, 2), "2")

    orders = {"birds": Order(3, "3", (Choice("cpu", "3" * 64),))}
    models.accept(VerifiedAssignment(Assignment(device="it", serial=(0, 3), models=orders)))
    status = Models(tmp_path, None, lambda event: None).statuses["birds"]
    assert (status.phase, status.wanted, status.serving.version) == ("fetching", "3", "2")
