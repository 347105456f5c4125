"""A release that is worse at one site is held there, by the server's samples or by the devices'."""

import numpy as np
import pytest

from edgefleet_ota.comparison import ChangesError, Check, Comparison
from edgefleet_ota.comparison.sites import FieldScores, SiteScores, Tally, verdicts
from edgefleet_server.domain.plan import Plan
from edgefleet_server.operations import bundles
from edgefleet_server.queries import rollout_views
from edgefleet_server.registry import comparisons
from edgefleet_server.rollouts import site_evidence
from tests.support.releases import MODEL

COMPARED = {"accept_changes": False}
WORSE, SAME, BETTER = (40, 0, 12), (40, 1, 1), (40, 12, 0)


def _tally(count, gained, lost):
    return Tally.of([(0, 1)] * gained + [(1, 0)] * lost + [(1, 1)] * (count - gained - lost))


def _fleet(paper, **samples):
    """Each device's site is its name without the digits."""
    for name, held in samples.items():
        paper.enrol(name, {"site": name.rstrip("123")}).samples = held
    paper.roll_out("1")


def _score_on_server(paper, old="1", new="2", **sites):
    scores = tuple(SiteScores(site, _tally(*it)) for site, it in sites.items())
    with paper.fleet.write() as work:
        found = FieldScores("", Check("score", "pass", "It is better."), True, scores)
        comparisons.keep_field(work, MODEL, old, new, found)
        site_evidence.hold_where_worse(work, MODEL, comparisons.compare(work, MODEL, old, new))


def _gates(paper, rollout):
    return {it.gate: it for it in paper.rollout(rollout).gates}


def _bundled(paper, **plan):
    fleet = paper.fleet
    contents = bundles.pack(fleet, fleet.write(), MODEL, "2", Plan(**plan), 3600, encrypted=False)
    return sorted(contents.per_device)


def test_chance_holds_no_site_of_many_and_a_real_loss_is_still_found():
    random, by_chance, found = np.random.default_rng(0), 0, 0
    for _ in range(200):
        sites = {str(n): _tally(100, *random.binomial(50, 0.2, 2)) for n in range(40)}
        by_chance += "worse" in verdicts(sites).values()
        found += verdicts(sites | {"bad": _tally(100, 2, 25)})["bad"] == "worse"
    assert (by_chance <= 5, found) == (True, 200)
    assert verdicts({"few": _tally(5, 0, 5)}) == {"few": "unclear"}
    quiet = {str(n): _tally(30, 1, 1) for n in range(100)}
    assert verdicts(quiet | {"small": _tally(10, 0, 6)})["small"] == "worse"


@pytest.mark.slow
def test_the_servers_samples_hold_a_site_for_late_devices_bundles_and_ways_back(paper):
    _fleet(paper, north=None, south=None)
    _score_on_server(paper, north=WORSE, south=(90, 40, 0))
    rollout = paper.roll_out("2", **COMPARED)
    paper.enrol("north2", {"site": "north"})
    paper.enrol("south2", {"site": "south"})
    paper.after(rollout, "retry")
    assert paper.serving() == {"north": "1", "north2": "1", "south": "2", "south2": "2"}
    shown = paper.rollout(rollout)
    assert (shown.state, shown.counts) == ("completed", {"skipped": 2, "updated": 2})
    assert shown.devices[0].reason == shown.held["north"]
    assert "--accept-changes" in shown.held["north"]
    with pytest.raises(ChangesError, match="held at north"):
        paper.start("2", select={"site": "north"}, **COMPARED)
    assert paper.after(paper.roll_out("3"))["north"] == "1"
    assert _bundled(paper) == ["south", "south2"]
    paper.label("north2", {"site": "south"})
    paper.settle()
    assert (paper.serving()["north"], paper.serving()["north2"]) == ("1", "2")
    paper.roll_out("2", select={"site": "north"}, accept_changes=True)
    assert paper.serving()["north"] == "2"


@pytest.mark.parametrize("waves", [("100%",), ("1", "2", "3", "100%")])
def test_one_sites_refusal_stops_it_there_and_the_others_get_it(paper, waves):
    _fleet(paper, north1=WORSE, north2=None, south=BETTER, east=None)
    rollout = paper.roll_out("2", waves=waves, **COMPARED)
    assert paper.serving() == {"north1": "1", "north2": "1", "south": "2", "east": "2"}
    shown = paper.rollout(rollout)
    assert (shown.state, shown.counts) == ("completed", {"failed": 1, "skipped": 1, "updated": 2})
    assert _gates(paper, rollout)["accuracy"].outcome == "held"
    assert [(it.site, it.verdict, it.worse) for it in shown.site_tests] == [
        ("north", "worse", 12),
        ("south", "better", 0),
    ]
    with paper.fleet.read() as work:
        assert rollout_views.comparison(work, MODEL, "1", "2").sites == shown.site_tests
    assert _bundled(paper) == ["east", "south"]
    assert paper.after(rollout, "retry")["north2"] == "1"
    paper.devices["north1"].samples = SAME
    assert set(paper.after(rollout, "retry").values()) == {"2"}


@pytest.mark.parametrize("first", ["a", "d"])
def test_a_site_with_samples_is_asked_before_any_that_cannot_judge(paper, first):
    others = {name: None for name in "abcd" if name != first}
    _fleet(paper, **{first: WORSE, "witness": WORSE}, **others)
    rollout = paper.roll_out("2", waves=("1", "2", "100%"), **COMPARED)
    assert (paper.rollout(rollout).state, set(paper.serving().values())) == ("rolled-back", {"1"})
    assert _gates(paper, rollout)["accuracy"].outcome == "fail"
    assert set(paper.rollout(rollout).held) == {first, "witness"}


def test_a_refusal_halts_where_nothing_speaks_for_the_release_or_nobody_is_left(paper):
    _fleet(paper, north=WORSE, south=None)
    assert paper.rollout(paper.roll_out("2", **COMPARED)).state == "rolled-back"
    _score_on_server(paper, new="3", south=BETTER)
    alone = paper.roll_out("3", select={"site": "north"}, **COMPARED)
    assert "No other device" in _gates(paper, alone)["accuracy"].sentence
    assert paper.rollout(paper.roll_out("3", **COMPARED)).state == "completed"
    assert paper.serving() == {"north": "1", "south": "3"}


def test_a_sites_devices_are_judged_together(paper):
    _fleet(paper, north1=(40, 0, 3), north2=(40, 0, 3), north3=(40, 0, 3), south=SAME)
    rollout = paper.roll_out("2", **COMPARED)
    assert paper.serving() == {"north1": "1", "north2": "1", "north3": "1", "south": "2"}
    assert paper.rollout(rollout).site_tests[0].samples == 120


def test_samples_that_vouch_stand_in_for_traffic_and_labels_and_nothing_else_passes(paper):
    _fleet(paper, north=SAME, south=(5, 0, 0))
    plan = {"min_samples": 200, "min_labels": 30, **COMPARED}
    waiting = paper.roll_out("2", select={"site": "south"}, **plan)
    assert _gates(paper, waiting)["samples"].outcome == "wait"
    assert "5 of 30" in _gates(paper, waiting)["accuracy"].sentence
    rollout = paper.roll_out("2", select={"site": "north"}, **plan)
    passed = {name for name, it in _gates(paper, rollout).items() if it.outcome == "pass"}
    assert paper.rollout(rollout).state == "completed"
    assert passed == {"installs", "silence", "accuracy"}


def test_a_hold_leaves_no_device_without_a_model_or_on_a_withdrawn_one(paper):
    _fleet(paper, north=None, south=None)
    paper.steer(1, "abort")  # So that latecomers do not get the old release.
    _score_on_server(paper, north=WORSE, south=(90, 40, 0))
    rollout = paper.roll_out("2", **COMPARED)
    paper.enrol("north2", {"site": "north"})
    paper.settle()
    assert paper.serving() == {"north": "1", "north2": "2", "south": "2"}
    paper.withdraw("1")
    paper.settle()
    assert (paper.serving()["north"], paper.stranded()) == ("2", [])
    assert paper.rollout(rollout).held == {}


def test_a_late_comparison_holds_a_device_whose_samples_came_before_it_had_a_site(paper):
    _fleet(paper, north1=None, south=None)
    paper.disconnect("north1")
    rollout = paper.roll_out("2", **COMPARED)
    _score_on_server(paper, north1=WORSE, elsewhere=WORSE, south=(90, 40, 0))
    paper.settle()
    paper.connect("north1")
    paper.settle()
    assert paper.serving() == {"north1": "1", "south": "2"}
    assert (paper.rollout(rollout).state, [*paper.rollout(rollout).held]) == (
        "completed",
        ["north1"],
    )
    _score_on_server(paper)  # The samples were erased.
    assert paper.after(paper.roll_out("2", **COMPARED), "retry")["north1"] == "2"


def test_what_devices_found_holds_later_rollouts_bundles_and_pins(paper):
    _fleet(paper, north1=WORSE, north2=None, south=BETTER)
    paper.roll_out("2", **COMPARED)
    paper.disconnect("north1")
    assert paper.rollout(paper.roll_out("2", select={"site": "south"}, **COMPARED)).held == {}
    assert _bundled(paper) == ["south"]
    assert [*paper.rollout(paper.roll_out("2", **COMPARED)).held] == ["north"]
    with pytest.raises(ChangesError, match="held at north"):
        paper.pin("north2", "2", accept_changes=False)
    assert paper.serving() == {"north1": "1", "north2": "1", "south": "2"}
    paper.roll_out("2", select={"name": "north2"})
    paper.roll_out("2", **COMPARED)
    assert paper.serving()["north2"] == "2"


def test_the_counts_from_a_bundle_are_shown_and_hold_the_site(paper):
    _fleet(paper, north1=WORSE, north2=None, south=BETTER)
    for name, version in (("north1", "2"), ("south", "2"), ("south", "3")):
        paper.devices[name].hear(paper.export(name, version, accept_changes=False))
        paper.devices[name].work()
        paper.settle()
    with paper.fleet.read() as work:
        sites = rollout_views.comparison(work, MODEL, "1", "2").sites
    assert [(it.site, it.verdict, it.samples) for it in sites] == [
        ("north", "worse", 40),
        ("south", "better", 40),
    ]
    assert _bundled(paper) == ["south"]


def test_a_release_that_mends_class_names_is_still_tried_on_a_devices_samples(paper):
    _fleet(paper, north=WORSE, south=BETTER)
    with paper.fleet.write() as work:
        comparisons.keep(work, MODEL, Comparison(old="1", new="2", checks=(), mends_labels=True))
    paper.roll_out("2", **COMPARED)
    assert paper.serving() == {"north": "1", "south": "2"}
