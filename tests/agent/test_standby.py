"""The previous release answers only callers that would understand it, and holds nobody up."""

from contextlib import ExitStack

import pytest

from tests.support.callers import Callers
from tests.support.releases import BLACK, LABELS, MODEL, RED
from tests.support.waiting import eventually

PATIENT = {"request_seconds": 600}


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
