import pytest
from msgspec.structs import replace

from edgefleet_common.errors import InputError
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.messages import Agreement
from edgefleet_ota.summary import Summary
from edgefleet_ota.telemetry import bucket_of
from edgefleet_server.domain.plan import Compared, Plan, Thresholds
from edgefleet_server.domain.stats import Stats, merged, stats_of
from edgefleet_server.rollouts.gates import examine
from edgefleet_server.rollouts.gates.cohort import Observed, ReleaseFacts
from edgefleet_server.rollouts.windows import parse_window, why_closed
from tests.support.fleets import FAULTS, rehearse


def _stats(ms=10, errors=0, memory=1e8, classes=(700, 300), confidence=8, correct=90, labelled=100):
    return Stats(
        periods=20,
        requests=1000,
        errors=errors,
        model_latency={bucket_of(ms): 1000},
        memory_bytes=int(memory),
        summarised=1000,
        classes={i: n for i, n in enumerate(classes) if n},
        confidence={confidence: 1000},
        labelled=labelled,
        correct=correct,
    )


def _doubts(new, past=None, controls=None, plan=None):
    past = past or _stats()
    seen = [Observed("a", "npu", 0, "updated", True, past=past, new=new)]
    seen += [
        Observed(name, "npu", 1, "pending", True, past=past, old=controls or past) for name in "bc"
    ]
    seen += [Observed("d", "cpu", 0, "updated", True, past=_stats(), new=_stats())]
    findings = examine(plan or Plan(), 0, seen)
    assert all(it.sentence.endswith(".") for it in findings)
    return {(it.gate, it.target): it.outcome for it in findings if it.outcome in ("wait", "fail")}


@pytest.mark.parametrize(
    ("gate", "change"),
    [
        ("latency", {"ms": 20}),
        ("errors", {"errors": 50}),
        ("memory", {"memory": 3e8}),
        ("predictions", {"classes": (100, 900)}),
        ("confidence", {"confidence": 3}),
        ("accuracy", {"correct": 60}),
    ],
)
def test_each_gate_fails_alone_on_its_own_target_unless_it_is_off(gate, change):
    assert _doubts(_stats()) == {}
    assert _doubts(_stats(**change)) == {(gate, "npu"): "fail"}
    assert _doubts(_stats(**change), plan=Plan(gates=Thresholds(**{gate: None}))) == {}


@pytest.mark.parametrize(
    "change",
    [{"ms": 20}, {"errors": 50}, {"classes": (100, 900)}, {"confidence": 3}, {"correct": 60}],
)
def test_what_also_happened_on_the_old_release_is_not_held_against_the_new(change):
    assert _doubts(_stats(**change), controls=_stats(**change)) == {}


def test_a_collapse_shows_even_where_one_class_was_usual():
    doubts = _doubts(_stats(classes=(1000, 0)), past=_stats(classes=(880, 120)))
    assert doubts == {("predictions", "npu"): "fail"}


@pytest.mark.parametrize("plan", [Plan(), Plan(soak_seconds=0, min_samples=0)])
@pytest.mark.parametrize("step", ["pending", "updated"])
def test_no_gate_vanishes_and_none_passes_on_nothing(plan, step):
    findings = examine(plan, 0, [Observed("a", "npu", 0, step, True)])
    assert {it.gate for it in findings} == {*Thresholds.__struct_fields__, "agreement", "samples"}
    assert {it.gate for it in findings if it.outcome == "pass"} <= {"installs", "silence"}


def test_a_signal_that_only_the_old_release_gave_fails_its_gates():
    assert _doubts(replace(_stats(), classes={}, confidence={}, summarised=0)) == {
        ("predictions", "npu"): "fail",
        ("confidence", "npu"): "fail",
    }


def _detector(*rates):
    reports = [Summary(100, {0: 50} if it else {}, {8: 50} if it else {}, {}, it) for it in rates]
    common = {"classes": {}, "confidence": {}, "summarised": 0}
    return merged([replace(_stats(), **common), *map(stats_of, reports)])


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ((300, 320, 280), (310, 250, 330), None),
        ((300, 320, 280), (0, 0, 0), "fail"),
        ((300, 320, 280), (90, 100, 80), "fail"),
        ((300, 320, 280), (900, 990, 950), "fail"),
        ((300, 320, 280), (0,), "wait"),
        ((0, 0, 300, 0), (0, 0, 0), "wait"),  # The scene may just be empty.
        ((0, 0, 300, 0), (0, 40, 0), None),
    ],
)
def test_detections_per_frame(before, after, outcome):
    assert _doubts(_detector(*after), _detector(*before)).get(("detections", "npu")) == outcome


def test_a_scene_that_empties_after_a_good_shadow_is_waited_for():
    shadowed = Compared(Agreement(50, 50, 1))
    past, new = _detector(300, 300, 300), _detector(0, 0, 0)
    seen = [Observed("a", "npu", 0, "updated", True, compared=shadowed, past=past, new=new)]
    assert {it.outcome for it in examine(Plan(), 0, seen) if it.gate == "detections"} == {"wait"}
    seen += [Observed(name, "npu", 1, "pending", True, past=past, old=past) for name in "bc"]
    assert {it.outcome for it in examine(Plan(), 0, seen) if it.gate == "detections"} == {"fail"}


def test_gates_allow_for_what_the_users_samples_showed_or_an_operator_accepted():
    new = replace(_detector(90, 100, 80), confidence={3: 150})
    seen = [
        Observed("a", "npu", 0, "updated", True, replaces="1", past=_detector(*[300] * 3), new=new)
    ]
    measured = Comparison(old="1", new="2", checks=(), confidence_fall=0.5, detections_factor=0.3)

    def failing(plan, *found):
        return {
            it.gate
            for it in examine(plan, 0, seen, ReleaseFacts((), found))
            if it.outcome == "fail"
        }

    assert failing(Plan()) == {"confidence", "detections"}
    assert failing(Plan(), measured) == failing(Plan(accept_changes=True)) == set()


def test_without_evidence_a_gate_waits():
    assert _doubts(Stats(), plan=Plan(min_labels=5)) == {
        (gate, "npu"): "wait"
        for gate in ("samples", "latency", "memory", "predictions", "confidence", "accuracy")
    }
    assert _doubts(Stats(), plan=Plan(soak_seconds=0, min_samples=0)) == {}


@pytest.mark.parametrize(
    ("silent", "elsewhere", "outcome"), [(1, 0, "wait"), (2, 0, "fail"), (2, 5, "wait")]
)
def test_silence_fails_on_a_second_device_unless_the_others_are_silent_too(
    silent, elsewhere, outcome
):
    seen = [Observed(str(n), "npu", 0, "updated", False, silent=True) for n in range(silent)]
    seen += [
        Observed(f"x{n}", "npu", 1, "pending", n >= elsewhere, silent=n < elsewhere)
        for n in range(10)
    ]
    assert [it.outcome for it in examine(Plan(), 0, seen) if it.gate == "silence"] == [outcome]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.slow
def test_whole_rollouts_on_noisy_fleets(seed):
    assert rehearse(seed)[0] == "completed"
    for fault in FAULTS:
        ending, wave, _ = rehearse(seed, fault)
        assert (wave, ending != "completed") == (0, True), fault


FRIDAY_2130_UTC = 1_798_234_200


@pytest.mark.parametrize(
    ("window", "zone", "is_open"),
    [
        ("21:00-22:00", "UTC", True),
        ("21:00-22:00", "Africa/Nairobi", False),
        ("Mon - Fri 22.00 - 4.00", "Africa/Nairobi", True),  # Half past midnight, on Saturday.
        ("sat,sun 22:00-04:00", "Africa/Nairobi", False),
        ("saturday-monday 0:00-24:00", "Asia/Kolkata", True),
        ("0:00-24:00", "Mars/Olympus", False),
    ],
)
def test_windows_are_in_the_sites_time(window, zone, is_open):
    assert (why_closed([window], zone, FRIDAY_2130_UTC) is None) == is_open


@pytest.mark.parametrize(
    "text", ["", "night", "25:00-1:00", "1:00-1:00", "1:60-2:00", "s 1:00-2:00", "mon- 1:00-2:00"]
)
def test_a_window_that_makes_no_sense(text):
    with pytest.raises(InputError):
        parse_window(text)


@pytest.mark.parametrize(
    ("labels", "ms", "plan", "outcome"),
    [
        (True, 22, Plan(), "pass"),
        (True, 45, Plan(), "fail"),
        (False, 22, Plan(), "fail"),
        (True, 22, Plan(gates=Thresholds(latency=1.5)), "fail"),
    ],
)
def test_a_larger_model_that_labels_vouch_for_may_cost_as_much_more(labels, ms, plan, outcome):
    new = _stats(ms=ms, memory=ms * 1.2e7)
    seen = [Observed("a", "cpu", 0, "updated", True, replaces="1", past=_stats(), new=new)]
    found = Comparison(old="1", new="2", checks=(), settled_by_labels=labels)
    findings = examine(plan, 0, seen, ReleaseFacts(comparisons=[found], growth={("1", "cpu"): 2.2}))
    outcomes = {it.gate: it.outcome for it in findings}
    assert outcomes["latency"] == outcome
    assert outcomes["memory"] == ("pass" if labels and ms == 22 else "fail")


def _generator(cut_off=20, first_ms=300):
    endings = {"finished": 1000 - cut_off, "repeating": cut_off, "cancelled": 500}
    return replace(_stats(), endings=endings, first_token={bucket_of(first_ms): 1000})


@pytest.mark.parametrize(
    ("change", "gate"),
    [({"cut_off": 60}, None), ({"cut_off": 400}, "endings"), ({"first_ms": 900}, "latency")],
)
def test_a_generator_is_judged_by_its_endings_and_its_first_token(change, gate):
    assert _doubts(_generator(**change), _generator()) == ({(gate, "npu"): "fail"} if gate else {})
