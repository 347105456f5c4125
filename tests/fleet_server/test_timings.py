"""Whom the server asks to time a release, and what it makes of their answers."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions import install, lifecycle
from edgefleet_ota.messages import Problem, Resources
from edgefleet_ota.timing import Figure, Timing
from edgefleet_server.devices import timings
from edgefleet_server.domain import fastest
from edgefleet_server.domain.fastest import Option
from edgefleet_server.domain.plan import Plan
from edgefleet_server.domain.states import Step
from edgefleet_server.domain.stats import Stats
from edgefleet_server.queries import timing_views
from edgefleet_server.rollouts import driver, moves, restoring
from edgefleet_server.rollouts.gates import traffic
from edgefleet_server.rollouts.gates.cohort import Cohort, Observed, ReleaseFacts
from edgefleet_server.store.tables.devices import Device
from edgefleet_targets.pipeline_spec import Execution
from edgefleet_targets.profiles import RESERVE
from tests.support import paper_fleet
from tests.support.fake_hardware import FakeHardware
from tests.support.paper_fleet import PaperFleet
from tests.support.releases import MODEL
from tests.support.site import Site

ROOMY = Resources(4 * 10**9, threads=1)
FLOAT_WINS, SMALL_WINS = {"small": 20, RESERVE: 10}, {"small": 10, RESERVE: 20}


def report(times, number=0, version="1", busy=0, spread=0.02):
    figures = tuple(
        Figure(
            target,
            0,
            ms,
            ms * (1 - spread),
            ms * (1 + spread),
            20,
            10**8 * (1 + (target == RESERVE)),
        )
        for target, ms in times.items()
    )
    return Timing(model=MODEL, version=version, number=number, figures=figures, busy=busy)


@pytest.mark.parametrize(
    ("reports", "winner"),
    [
        ([report(FLOAT_WINS)], RESERVE),
        ([report({"small": 20, RESERVE: 18.5})], "small"),
        ([report({"small": 1, RESERVE: 0.6})], "small"),
        ([report(FLOAT_WINS, spread=0.4)], "small"),
        ([report({RESERVE: 1})], "small"),
        ([report(FLOAT_WINS), report(SMALL_WINS)], "small"),
        (
            [report(FLOAT_WINS), report({"small": 0.001, RESERVE: 9999}), report(FLOAT_WINS)],
            RESERVE,
        ),
    ],
)
def test_the_first_guess_stays_unless_most_reports_show_a_clear_gain(reports, winner):
    assert fastest.choose(Option("small"), ["small", RESERVE], reports).target == winner


@pytest.fixture(scope="module")
def hardware(tmp_path_factory):
    """A server's folder with two releases, and the capabilities that suit them."""
    folder = tmp_path_factory.mktemp("timings")
    with pytest.MonkeyPatch.context() as patch, closing(Site(folder, broker="embedded")) as site:
        fake = FakeHardware(folder, patch)
        fake.target("small", 20)
        fake.target(RESERVE, -1)
        for version in "12":
            site.client.publish(fake.release(version, "small", ballast=50_000))
    return site.data, fake.probe(None)


class TimingDevice(paper_fleet.PaperDevice):
    asked = None
    fails_on_float = is_idle = False

    def work(self):
        model = self.model
        if self.is_idle and model.wants_better_artifact:  # Without callers, its trial never ends.
            proving = lifecycle.step(model, lifecycle.Event.FETCHED)
            self.model = lifecycle.switched(proving, install.candidates(model)[0], None)
        if self.is_idle:
            return
        if self.fails_on_float and model and model.wants_better_artifact:
            self.model = lifecycle.failed(model, Problem("wrong_answers", "It answers wrongly."))
        super().work()

    def status(self):
        status, real = super().status(), Execution("fake", "1", "cpu")
        return replace(
            status, models={k: replace(v, execution=real) for k, v in status.models.items()}
        )

    def hear(self, assignment):
        super().hear(assignment)
        self.asked = assignment.timings.get(MODEL)


class Fleet(PaperFleet):
    def add(self, names, resources=ROOMY, **hardware):
        for name in names:
            self.enrol(name)
            found = replace(self.found, hardware=replace(self.found.hardware, **hardware))
            with self.fleet.write() as work:
                row = work.db.get(Device, name)
                row.hello = replace(row.hello, capabilities=found, resources=resources)

    def asked(self):
        query = "SELECT device FROM devicetiming WHERE found IS NULL AND is_open"
        return "".join(sorted(it for (it,) in self.sql(query)))

    def answer(self, name, times, **more):
        asked = self.devices[name].asked
        with self.fleet.write() as work:
            timings.take(work, name, report(times, asked.number, asked.version, **more))
        self.settle()

    def step(self):
        driver.act_on_timings(self.fleet)
        super().settle()
        return self.on_float()

    def settle(self):
        super().settle()
        for _ in range(4):
            self.step()

    def on_float(self):
        current = {name: it.model and it.model.current for name, it in self.devices.items()}
        return "".join(name for name, it in current.items() if it and it.target == RESERVE)

    def verdict(self):
        with self.fleet.read() as work:
            return timing_views.of_release(work, MODEL, "1")[0].verdict


@pytest.fixture
def fleet(hardware, tmp_path, monkeypatch):
    monkeypatch.setattr(paper_fleet, "PaperDevice", TimingDevice)
    fleet = Fleet(hardware[0], tmp_path / "server")
    fleet.found = hardware[1]
    with closing(fleet.fleet):
        yield fleet


def test_one_lying_device_moves_no_other_and_is_outvoted(fleet):
    fleet.add("abcd")
    fleet.roll_out("1")
    assert fleet.asked() == "ab"
    fleet.answer("a", FLOAT_WINS)
    assert fleet.on_float() == "a"
    fleet.answer("b", SMALL_WINS)
    assert (fleet.on_float(), fleet.asked()) == ("a", "c")
    assert "disagree" in fleet.verdict()
    fleet.answer("c", SMALL_WINS)
    assert (fleet.on_float(), fleet.asked()) == ("", "")


def test_two_that_agree_move_those_that_can_afford_it(fleet):
    fleet.add("a", Resources(ROOMY.memory_bytes, metered=True, threads=1))
    fleet.add("b", Resources(150 * 10**6, threads=1))
    fleet.add("cdef")
    fleet.add("g", None)  # As an agent of 0.1.0.
    fleet.add("h", cpu_model="Another")
    fleet.roll_out("1")
    fleet.pin("f")
    assert fleet.asked() == "cdh"
    fleet.answer("c", FLOAT_WINS)
    fleet.answer("d", FLOAT_WINS)
    assert (fleet.on_float(), fleet.asked()) == ("cde", "h")
    assert [it.target for it in fleet.export("e", "1").models[MODEL].choices] == ["small"]

    fleet.unpin("f")
    fleet.roll_out("2")
    assert fleet.on_float() == "cdef"
    fleet.answer("c", {"small": 10, RESERVE: 10.5})
    fleet.answer("d", {"small": 10, RESERVE: 10.5})
    assert fleet.on_float() == "cdef"  # So slight a gain is worth no download.


@pytest.mark.parametrize(("busy", "expected"), [(0, 1), (0.6, 0)])
def test_an_open_rollout_tries_the_winner_on_one_device_unless_the_timer_was_busy(
    fleet, busy, expected
):
    fleet.add("abcd")
    fleet.roll_out("1", waves=("1", "100%"), soak_seconds=3600)
    (first,) = fleet.asked()
    fleet.answer(first, FLOAT_WINS, busy=busy)
    assert len(fleet.on_float()) == expected
    assert first not in fleet.on_float()
    assert sum(map(bool, fleet.serving().values())) == 1 + expected


def test_a_device_that_never_answers_is_replaced(fleet, monkeypatch):
    fleet.add("abc")
    fleet.roll_out("1")
    fleet.answer("a", FLOAT_WINS)
    with monkeypatch.context() as patch:
        patch.setattr(timings, "AWAITED_SECONDS", -1)
        driver.act_on_timings(fleet.fleet)
    fleet.settle()
    assert fleet.asked() == "c"


def test_a_request_that_is_called_off_is_closed_and_another_device_is_asked(fleet):
    fleet.add("abc")
    fleet.roll_out("1")
    assert fleet.asked() == "ab"
    fleet.pin("a")
    fleet.settle()
    assert fleet.asked() == "bc"
    fleet.roll_out("2")
    assert fleet.sql("SELECT device FROM devicetiming WHERE version = '1' AND is_open") == []


def test_a_report_that_nobody_asked_for_counts_for_nothing(fleet):
    fleet.add("abc")
    fleet.roll_out("1")
    fleet.answer("a", FLOAT_WINS)
    fleet.devices["c"].asked = fleet.devices["b"].asked
    fleet.answer("c", FLOAT_WINS)
    assert (fleet.on_float(), fleet.asked()) == ("a", "b")


@pytest.mark.parametrize(("failing", "expected"), [("a", ""), ("c", "abde"), ("cd", "ab")])
def test_a_winner_that_fails_on_a_timer_or_on_two_others_goes_to_no_more(fleet, failing, expected):
    fleet.add("abcd")
    fleet.roll_out("1")
    for name in failing:
        fleet.devices[name].fails_on_float = True
    fleet.answer("a", FLOAT_WINS)
    fleet.answer("b", FLOAT_WINS)
    fleet.add("e")
    fleet.settle()
    assert (fleet.on_float(), fleet.serving()["e"]) == (expected, "1")
    assert ("has failed" in fleet.verdict()) is ("e" not in expected)


def test_devices_move_in_steps_that_grow_as_trials_end(fleet, monkeypatch):
    fleet.add("abcdefghi")
    fleet.roll_out("1")
    for it in fleet.devices.values():
        it.is_idle = True
    fleet.disconnect("c")
    fleet.answer("a", FLOAT_WINS)
    fleet.answer("b", FLOAT_WINS)
    assert fleet.on_float() == "a"
    fleet.devices["a"].is_idle = False
    fleet.devices["a"].work()
    fleet.settle()
    assert fleet.on_float() == "abd"
    fleet.disconnect("d")  # The winner may have brought it down.
    monkeypatch.setattr(moves, "AWAITED_SECONDS", -1)
    assert [fleet.step(), fleet.step()] == ["abdef", "abdefghi"]
    fleet.connect("c")
    fleet.settle()
    assert fleet.on_float() == "abcdefghi"


def test_a_pin_on_the_release_that_it_serves_keeps_its_artifact(fleet):
    fleet.add("abc")
    fleet.roll_out("1")
    fleet.pin("c")
    fleet.answer("a", FLOAT_WINS)
    fleet.answer("b", FLOAT_WINS)
    fleet.pin("c", "1")
    fleet.settle()
    assert fleet.on_float() == "ab"
    assert fleet.sql("SELECT DISTINCT state FROM rollout") == [("completed",)]


def test_a_withdrawal_calls_off_a_timing(fleet):
    fleet.add("a")
    fleet.roll_out("1")
    assert fleet.devices["a"].asked
    fleet.withdraw("1")
    fleet.settle()
    assert (fleet.devices["a"].asked, fleet.serving()) == (None, {"a": "1"})


def test_a_pin_calls_off_a_move_and_a_timing_until_it_is_lifted(fleet):
    fleet.add("abc")
    fleet.roll_out("1")
    fleet.disconnect("c")
    fleet.pin("a")
    fleet.settle()
    assert fleet.devices["a"].asked is None
    fleet.unpin("a")
    fleet.settle()
    fleet.answer("a", FLOAT_WINS)
    fleet.answer("b", FLOAT_WINS)
    fleet.pin("c")
    fleet.connect("c")
    fleet.settle()
    assert fleet.on_float() == "ab"
    fleet.unpin("c")
    fleet.settle()
    assert fleet.on_float() == "abc"


def test_figures_that_cannot_be_of_that_hardware_are_dropped(fleet):
    fleet.add("ab")
    fleet.roll_out("1")
    sent = report({"small": 20, RESERVE: 10, "unheard-of": 1}, fleet.devices["a"].asked.number)
    small, fast, other = sent.figures
    with fleet.fleet.write() as work:
        timings.take(work, "a", replace(sent, figures=(small, replace(fast, threads=999), other)))
        row = work.db.get(Device, "b")
        row.hello = replace(row.hello, resources=replace(ROOMY, threads=2))
    fleet.answer("b", FLOAT_WINS)
    with fleet.fleet.read() as work:
        (rows,) = (it for it in timings.by_kind(work, MODEL, "1").values() if len(it) == 2)
        assert [it.found.figures for it in rows] == [(small,), ()]


def test_the_verdict_names_a_faster_artifact_that_does_not_fit(fleet):
    fleet.add("a", Resources(600 * 10**6, threads=1))
    fleet.roll_out("1")
    fleet.answer("a", FLOAT_WINS)
    assert fleet.on_float() == ""
    assert f"{RESERVE} is faster, but needs more memory" in fleet.verdict()


def test_a_restore_moves_no_device(fleet):
    fleet.add("abc")
    fleet.roll_out("1")
    fleet.answer("a", FLOAT_WINS)
    with fleet.fleet.write() as work:
        restoring.adopt_what_runs(work, "Restored.")
    fleet.answer("b", FLOAT_WINS)
    assert fleet.on_float() == "a"


@pytest.mark.parametrize(("was_on", "outcome"), [("small", "not judged"), (RESERVE, "fail")])
def test_the_memory_gate_does_not_blame_a_release_for_a_timings_choice(was_on, outcome):
    past, new = (Stats(requests=50, memory_bytes=it * 10**6) for it in (80, 240))
    device = Observed("a", RESERVE, 0, Step.UPDATED, True, past=past, new=new, was_on=was_on)
    facts = ReleaseFacts(timed=frozenset({"small", RESERVE}))
    assert traffic.memory(Cohort(Plan(), 0, RESERVE, [device], facts), 2).outcome == outcome
