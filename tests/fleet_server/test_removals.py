"""A removal, together with everything else that decides what a device runs."""

import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions.device_state import model_assigned
from edgefleet_ota.assignment import Order
from edgefleet_server.devices.inventory import find_device
from tests.support.releases import MODEL


@pytest.fixture
def removed(paper):
    """Both served 1. `away` was offline when the model was removed."""
    paper.enrol("here", {"site": "north"})
    paper.enrol("away", {"site": "north"}, refuses="3")
    paper.roll_out("1")
    paper.disconnect("away")
    paper.remove(site="north")
    paper.settle()
    assert paper.serving() == {"here": None, "away": "1"}
    return paper


@pytest.mark.parametrize(("verb", "here"), [("abort", "2"), ("rollback", None)])
def test_it_stands_until_a_later_release_has_arrived_and_after_that_is_taken_back(
    removed, verb, here
):
    rollout = removed.roll_out("2")
    removed.steer(rollout, verb)
    removed.connect("away")
    removed.settle()
    assert (removed.serving(), removed.stranded()) == ({"here": here, "away": None}, [])
    assert removed.rollout(rollout).state == {"abort": "aborted", "rollback": "rolled-back"}[verb]


def test_it_stands_where_the_later_release_fails(removed):
    removed.start("3", roll_back=False)
    removed.connect("away")
    removed.settle()
    assert removed.serving() == {"here": "3", "away": None}


def test_it_follows_labels_both_ways(removed):
    for site, serving in (("south", "1"), ("north", None)):
        removed.label("here", {"site": site})
        removed.settle()
        assert removed.serving()["here"] == serving


def test_a_later_bundle_brings_it_back_and_no_older_removal_undoes_that(removed):
    away = removed.devices["away"]
    away.hear(bundle := removed.export("away", "2"))
    away.work()
    stale = replace(bundle, models={MODEL: Order(bundle.models[MODEL].attempt - 1, remove=True)})
    assert model_assigned(away.model, MODEL, stale).current.version == "2"
    removed.connect("away")
    removed.settle()
    assert removed.serving()["away"] == "2"
    assert removed.after(removed.roll_out("4")) == {"here": None, "away": "2"}


def test_an_agent_that_cannot_remove_still_leaves_what_is_withdrawn(paper):
    device = paper.enrol("old")
    with paper.fleet.write() as work:
        find_device(work, "old").hello = replace(device.hello, features=())
    paper.roll_out("1")
    paper.roll_out("2")
    paper.remove()
    paper.withdraw("2")
    paper.settle()
    assert paper.serving() == {"old": "1"}
