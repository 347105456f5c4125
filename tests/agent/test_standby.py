"""The previous release answers only callers that would understand it, and holds nobody up."""

from contextlib import ExitStack

import pytest

from edgefleet_agent.serving.fallback import may_stand_in
from edgefleet_agent.serving.wire import Contract
from edgefleet_targets.rows.spec import RowsSpec, Usual
from tests.support.callers import Callers
from tests.support.releases import BLACK, LABELS, MODEL, RED
from tests.support.waiting import eventually

PATIENT = {"request_seconds": 600}
READINGS = Usual(12, 3), Usual(60, 8)


@pytest.mark.parametrize(
    ("rows", "values", "v1", "v2"),
    [
        ({}, [(510, 45)], True, True),
        ({}, [(0.5, 0.05)], False, False),  # Kilowatts for watts.
        ({}, [(500, 50), (3, 1)], False, False),
        ({"usual": (Usual(720, 180), READINGS[1])}, [(500, 50)], False, False),
        ({"columns": ("b", "a"), "usual": READINGS[::-1]}, [(500, 50)], True, False),
        ({"mean": (12, 60), "std": (3, 8)}, [(500, 50)], True, False),
    ],
)
def test_it_answers_no_rows_in_the_wrong_units_or_places(rows, values, v1, v2):
    def contract(values, **changes):
        rows = RowsSpec(**{"columns": ("a", "b"), "usual": READINGS} | changes)
        usual = tuple(Usual(*it) for it in values)
        return Contract(b"", "regression", "rows", (), None, rows=rows, values=usual)

    old, new = contract([(500, 50)]), contract(values, **rows)
    assert [may_stand_in(old, new, is_raw=it, accepted=True) for it in (False, True)] == [v1, v2]


@pytest.mark.slow
def test_after_classes_were_reordered_it_covers_for_v1_alone(site, agent_process):
    agent = agent_process.start()
    site.deploy("1")
    site.deploy("2", fault="reordered", labels=LABELS[::-1])
    for _ in range(2):
        agent.workers()[-1].kill()
        reply = agent.infer().json()
        assert (reply["model_version"], round(reply["outputs"][0]["data"][2])) == ("2", 20)
    agent.workers()[-1].suspend()
    assert Callers(agent).ask(patience=1)[0] == "abandoned"
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_caller_that_names_the_version_waits_for_it(site, agent_process):
    agent = agent_process.start()
    site.deploy("1")
    site.deploy("2")
    agent.workers()[-1].kill()
    assert agent.infer(path=f"{MODEL}/versions/2").json()["model_version"] == "2"


@pytest.mark.slow
def test_after_accepted_changes_it_gives_no_old_labels_and_refuses_no_new_input(
    site, agent_process
):
    agent = agent_process.start()
    site.deploy("1")
    site.publish("2", labels=("rouge", "vert", "bleu"), input_name="pixels")
    assert site.roll_out("2", accept_changes=True)["state"] == "completed"
    agent.workers()[-1].kill()
    assert agent.post().json()["predictions"][0]["label"] == "rouge"
    agent.workers()[-1].kill()
    assert agent.infer("pixels").status_code == 200


@pytest.mark.slow
def test_bad_inputs_do_not_wait_for_a_worker_that_hangs(site, agent_process):
    agent, callers = agent_process.start(), Callers(agent_process)
    site.deploy("1")
    site.deploy("2", PATIENT, fault="hangs")
    with ExitStack() as stack:
        stack.enter_context(callers.send(BLACK))
        eventually(lambda: agent.serves() == "1")
        assert {callers.ask(RED[:60], patience=20)[0] for _ in range(8)} == {"bad_input"}
        assert agent.serves() == "1"
        agent.process.terminate()
    assert agent.process.wait(60) == 0  # Long before the hang's own limit.
