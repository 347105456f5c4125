"""A wrong release is stopped with no flags."""

import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.serving.wire import File, Infer
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.comparison import Comparison
from tests.builder.models import classifier_project
from tests.support.marks import slow
from tests.support.processes import OPERATOR, Traffic, call, call_json
from tests.support.releases import MODEL, SIDE, picture
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

SHIFTED = ("green", "blue", "red")
DIM = [picture((*(9 + n % 7 + 60 * (at == n % 3) for at in range(3)),)) for n in range(21)]
USUAL = {"min_samples": 200, "roll_back": True, "gates": {"latency": None}}


def _add(site, name="one"):
    return site.add(name, launch=ThreadWorker, heartbeat_seconds=0.2)


def _traffic(*agents):
    turns = itertools.cycle(itertools.product(DIM, agents))
    return Traffic(lambda: (turn := next(turns))[1].ask(turn[0])[0], threads=1)


def _gate(rollout, name="agreement"):
    return next(it for it in rollout["gates"] if it["gate"] == name)


def _v2(name="image"):
    data = np.repeat(np.float32([1, 0, 0]), SIDE * SIDE).tolist()
    given = {"name": name, "shape": [1, 3, SIDE, SIDE], "datatype": "FP32", "data": data}
    return Infer(None, MODEL), json.dumps({"inputs": [given]}).encode()


def test_a_broken_contract_is_refused_everywhere_until_it_is_accepted(site, tmp_path):
    agent = _add(site)
    site.deploy("1")
    site.publish("2", input_name="input_0")
    for attempt in (
        lambda: site.start_rollout("2"),
        lambda: site.client.export(f"{MODEL}:2", tmp_path / "bundle"),
        lambda: site.client.pin_device("one", MODEL, "2"),
    ):
        with pytest.raises(EdgefleetError, match=r"the input 'image'.*--accept-changes") as told:
            attempt()
        assert (told.value.code, told.value.exit_status) == ("changes_refused", 1)
    assert "input 'image'" in site.client.preview_rollout(f"{MODEL}:2")["refusal"]
    assert site.client.compare_releases(f"{MODEL}:1", f"{MODEL}:2")["refused"]
    assert (len(site.client.rollouts()), site.client.device("one")["pins"]) == (1, [])

    assert site.roll_out("2", accept_changes=True)["state"] == "completed"
    assert '"accept_changes":true' in str(site.client.audit())
    for _ in range(5):
        with pytest.raises(InputError):
            agent.dispatcher.ask(*_v2())
    assert (agent.serves(), agent.dispatcher.health().errors) == ("2", 0)
    site.client.pin_device("one", MODEL, "1")
    agent.await_version("1")


def test_another_input_size_is_accepted_alone_and_its_answers_are_still_compared(site):
    agent, small = _add(site), SIDE // 2
    site.deploy("1")
    for given in DIM:
        agent.ask(given)
    site.publish("2", side=small, input_name="x")
    with pytest.raises(EdgefleetError, match=r"the input 'image'.*--accept-changes"):
        site.start_rollout("2", accept_size=True)

    site.publish("3", side=small, fault="needs light")
    ended = site.roll_out("3", accept_size=True)
    assert (ended["state"], _gate(ended)["outcome"], agent.serves()) == ("halted", "fail", "1")

    site.publish("4", side=small)
    with pytest.raises(EdgefleetError, match=r"Callers of /v2.*--accept-size"):
        site.start_rollout("4")
    assert (site.roll_out("4", accept_size=True)["state"], agent.serves()) == ("completed", "4")


@pytest.mark.slow
def test_a_device_whose_callers_still_send_the_old_size_answers_them_and_goes_back(site):
    agent = _add(site)
    site.deploy("1")
    site.publish("2", side=SIDE // 2)
    assert site.roll_out("2", accept_size=True)["state"] == "completed"
    for _ in range(5):
        agent.dispatcher.ask(*_v2())
    agent.await_version("1")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [({"labels": SHIFTED}, "labels in the old order"), ({"input_name": "x"}, "input 'image'")],
)
def test_a_device_that_the_server_knows_nothing_of_compares_a_bundle_itself(
    site, tmp_path, mistake, words, monkeypatch
):
    agent = site.enrol("far")
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)
    for version, changes in (("2", mistake), ("1", {})):
        site.publish(version, **changes)
    site.client.export(f"{MODEL}:1", tmp_path / "1")
    site.client.export(f"{MODEL}:2", tmp_path / "2")
    site.client.export(f"{MODEL}:2", tmp_path / "accepted", accept_changes=True)
    install_bundle(agent.start(launch=ThreadWorker).device, tmp_path / "1")
    with pytest.raises(EdgefleetError, match=words):
        install_bundle(agent.device, tmp_path / "2")
    assert agent.serves() == "1"
    assert install_bundle(agent.device, tmp_path / "accepted")[1].version == "2"


def test_with_no_waiting_a_device_still_compares_on_its_latest_inputs(site):
    agent = _add(site)
    site.deploy("1")
    for given in DIM:
        agent.ask(given)
    site.publish("2", fault="needs light")
    ended = site.roll_out("2")
    assert (ended["state"], _gate(ended)["outcome"], agent.serves()) == ("halted", "fail", "1")
    site.publish("3", fault="reordered", labels=("blue", "green", "red"))
    ended = site.roll_out("3")
    assert (ended["state"], _gate(ended)["outcome"], agent.serves()) == ("completed", "pass", "3")


@pytest.mark.slow
def test_a_device_finds_a_wrong_crop_that_agrees_more_than_the_floor(site):
    def framed(border, middle):
        pixels = np.full((40, 40, 3), border, np.uint8)
        pixels[10:30, 10:30] = middle
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    agent, colours = _add(site), 200 * np.eye(3)
    site.deploy("1")
    for n in range(30):
        agent.ask(framed(colours[n % 3] + n, colours[(n + (n % 10 < 3)) % 3]))
    site.publish("2", framing={"resize": "crop", "crop_fraction": 0.5})
    ended = site.roll_out("2")
    assert (ended["state"], agent.serves()) == ("halted", "1")
    assert 'With resize = "stretch"' in ended["reason"]


def test_the_first_wave_shadows_so_a_wrong_release_answers_nobody(site):
    agents = [_add(site, name) for name in "abc"]
    site.deploy("1")
    site.publish("2", fault="needs light")
    rollout = site.start_rollout("2", waves=["1", "100%"], **USUAL)
    eventually(lambda: site.client.rollout(rollout["id"])["counts"].get("shadowing"))
    with _traffic(*agents) as traffic:
        ended = site.wait(rollout)
    assert (ended["state"], ended["wave"], set(traffic.answers)) == ("rolled-back", 1, {"1"})


@pytest.mark.slow
def test_reordered_classes_pass_every_gate_and_an_idle_device_follows(site):
    busy, idle = _add(site, "busy"), _add(site, "idle")
    site.deploy("1")
    site.publish("2", fault="reordered", labels=("blue", "green", "red"))
    mostly_red = itertools.cycle([*DIM[::3] * 3, *DIM[:3]])
    with Traffic(lambda: busy.ask(next(mostly_red))[0], threads=1):
        eventually(lambda: sum(it["requests"] for it in site.client.traffic()) > 600)
        ended = site.roll_out("2", **USUAL | {"min_samples": 1000})
    outcomes = {it["gate"]: it["outcome"] for it in ended["gates"]}
    assert (ended["state"], idle.serves()) == ("completed", "2")
    assert (outcomes["agreement"], outcomes["predictions"]) == ("pass", "pass")
    assert (outcomes["accuracy"], outcomes["detections"]) == ("not judged", "not judged")


@pytest.mark.parametrize(
    ("old", "new", "serving"), [slow("needs light", None, "2"), (None, "needs light", "1")]
)
def test_posted_labels_overrule_agreement(site, old, new, serving):
    agent = _add(site)
    site.deploy("1", fault=old)
    site.publish("2", fault=new)
    site.start_rollout("2", **USUAL)
    eventually(lambda: agent.status.phase == "shadowing")
    turns = itertools.cycle(enumerate(DIM))

    def ask_and_label():
        at, given = next(turns)
        reply = agent.dispatcher.ask(File(), given)
        agent.dispatcher.recent.add_true_label(reply.id, ("red", "green", "blue")[at % 3])
        return reply.installed.version

    with Traffic(ask_and_label, threads=1):
        eventually(lambda: agent.status.phase != "shadowing")
    assert (agent.serves(), agent.status.agreement.mean < 0.6) == (serving, True)
    assert serving == "2" or "significantly worse" in agent.status.failure.message


@pytest.mark.slow
def test_a_wave_that_waits_for_a_day_raises_an_alert_and_promote_ends_the_wait(site):
    agent = _add(site)
    site.deploy("1")
    site.publish("2")
    rollout = site.start_rollout("2", **USUAL)
    eventually(lambda: agent.status.phase == "shadowing")
    site.skew = 86_400 + 60
    eventually(lambda: "stalled" in site.alerts())
    site.client.steer_rollout(rollout["id"], "promote")
    agent.await_version("2")
    assert "stalled" not in site.alerts()


def test_an_agent_that_cannot_compare_is_updated_and_shows_as_not_compared(site, monkeypatch):
    monkeypatch.setattr("edgefleet_agent.update.comparison.shadow_rules", lambda *_: None)
    agent = _add(site)
    site.deploy("1")
    site.publish("2")
    with _traffic(agent):
        ended = site.roll_out("2", **USUAL)
    assert (ended["state"], _gate(ended)["outcome"]) == ("completed", "not judged")
    assert "not compared" in _gate(ended)["sentence"]


@pytest.mark.slow
def test_a_mend_is_not_held_against_the_release_that_was_taken_back(site):
    agent = _add(site)
    site.deploy("1")
    site.publish("2", labels=SHIFTED, input_name="x")
    wrong = site.roll_out("2", accept_changes=True)
    agent.stop()
    site.client.steer_rollout(wrong["id"], "rollback")
    site.publish("3")
    rollout = site.start_rollout("3")
    assert [it["old"] for it in rollout["comparisons"]] == ["1"]
    agent.start(launch=ThreadWorker).await_version("3")


@pytest.mark.slow
def test_a_device_that_missed_an_accepted_change_takes_the_release_after_it(site):
    agent = _add(site)
    site.deploy("1")
    agent.stop()
    for version in "23":
        site.publish(version, input_name="x")
    site.start_rollout("2", accept_changes=True)
    site.start_rollout("3")
    agent.start(launch=ThreadWorker).await_version("3")


def test_the_old_release_answers_what_the_new_one_refuses_even_after_a_restart(site, monkeypatch):
    agent = _add(site)
    site.deploy("1")
    site.publish("2", input_name="input_0")
    monkeypatch.setattr("edgefleet_server.rollouts.survey.refusal", lambda *_, **__: None)
    monkeypatch.setattr("edgefleet_agent.update.comparison.shadow_rules", lambda *_: None)
    site.roll_out("2")
    agent.restart(launch=ThreadWorker).await_version("2")
    eventually(lambda: agent.dispatcher.can_load_standby)
    assert [agent.dispatcher.ask(*_v2()).installed.version for _ in range(3)] == ["1"] * 3
    agent.await_version("1")
    assert "refused a request" in agent.status.failure.message


def test_v2_requests_feed_the_same_signals_as_v1(site):
    agent = _add(site)
    site.deploy("1")
    by_v1 = agent.dispatcher.ask(File(), picture("red")).answer
    by_v2 = agent.dispatcher.ask(*_v2()).answer
    assert (by_v2.signals, by_v2.looks) == (by_v1.signals, pytest.approx(by_v1.looks))
    assert by_v2.signals.best == (0, 1.0)


def test_deploy_runs_both_on_the_users_data_and_names_the_setting(site, tmp_path):
    site.add(launch=ThreadWorker, stand_in="cpu")
    env = {
        "EDGEFLEET_URL": site.client.url,
        "EDGEFLEET_TOKEN": site.token,
        "EDGEFLEET_CACHE": str(tmp_path / "cache"),
    }
    (tmp_path / "project").mkdir()
    spec = classifier_project(tmp_path / "project")
    first = spec.read_text()
    name = first.split('"')[1]
    quickly = ("--soak", "0s", "--min-samples", 0, "--wait")
    call_json(OPERATOR, "deploy", spec, "--out", tmp_path / "elsewhere", *quickly, env=env)

    lines = [it for it in first.splitlines() if not it.startswith("evaluation")]
    unlabelled = "\n".join(lines).replace("1.0.0", "2.0.0")
    spec.write_text(unlabelled + '\n[input]\ncolor = "bgr"\n')
    refused = call(OPERATOR, "deploy", spec, *quickly, env=env, status=1)
    assert 'With color = "rgb" it would agree 100%' in " ".join(refused.stderr.split())
    assert len(site.client.releases()) == 1

    spec.write_text(first.replace("1.0.0", "2.0.0"))
    assert _gate(call_json(OPERATOR, "deploy", spec, *quickly, env=env))["outcome"] == "pass"
    found = call_json(OPERATOR, "release", "compare", f"{name}:1.0.0", f"{name}:2.0.0", env=env)
    assert (found["settled_by_labels"], found["agreement"]) == (True, 1)


@pytest.mark.slow
def test_a_later_wave_shadows_if_the_first_had_nothing_to_compare_with(site, monkeypatch):
    old = _add(site, "old")
    site.deploy("1")
    site.client.steer_rollout(site.client.rollouts()[0]["id"], "abort")
    new = _add(site, "new")
    site.publish("2", fault="needs light")
    first = site.client.device("new")["id"]
    monkeypatch.setattr(
        "edgefleet_server.rollouts.waves.divide",
        lambda found, *_: {it.device: int(it.device != first) for it in found},
    )
    rollout = site.start_rollout("2", **USUAL | {"min_samples": 20})
    new.await_version("2")
    with _traffic(new), _traffic(old) as traffic:
        ended = site.wait(rollout)
    assert (ended["state"], ended["wave"], set(traffic.answers)) == ("rolled-back", 2, {"1"})


def test_a_device_that_cannot_hold_both_compares_with_recorded_answers(site):
    agent = site.add()
    site.deploy("1")
    agent.restart(memory_budget=int(1.5 * agent.dispatcher.active.worker.memory_bytes())).serves()
    site.publish("2", fault="needs light")
    site.publish("3")
    assert "MB of memory" in site.roll_out("3")["devices"][0]["reason"]
    with _traffic(agent) as traffic:
        eventually(lambda: traffic.answers["1"] > len(DIM))
        refused = site.roll_out("2", limits={"stop_then_start": True})
        assert (_gate(refused)["outcome"], agent.serves()) == ("fail", "1")
        ended = site.roll_out("3", limits={"stop_then_start": True})
        assert (_gate(ended)["outcome"], agent.serves()) == ("pass", "3")
        site.steer(ended, "rollback")
    assert (agent.serves(), traffic.failures, set(traffic.answers)) == ("1", [], {"1", "3"})
    assert "worker_died" not in site.events()


@pytest.mark.slow
def test_a_device_is_judged_by_what_it_serves_once_the_past_is_settled(site):
    agent = _add(site)
    site.steer(site.deploy("1"), "rollback")
    assert site.client.replaced_by(f"{MODEL}:9") == []
    site.roll_out("1")
    site.publish("2", labels=SHIFTED)
    refused = site.roll_out("2", roll_back=True)
    assert (refused["state"], _gate(refused)["outcome"]) == ("rolled-back", "fail")
    site.roll_out("2", accept_changes=True)
    assert site.client.replaced_by(f"{MODEL}:9") == ["2"]

    agent.stop()
    for version in "34":
        site.publish(version, input_name="x", labels=SHIFTED)
    missed = site.start_rollout("3", accept_changes=True)
    assert site.client.replaced_by(f"{MODEL}:9") == ["3"]
    for rollout in (site.start_rollout("4"), missed):
        site.client.steer_rollout(rollout["id"], "abort")
    assert site.client.replaced_by(f"{MODEL}:9") == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"labels": SHIFTED}, "old order"),
        ({"color": "bgr", "fault": "reordered"}, "callers of /v2"),
    ],
)
def test_labels_at_the_builder_do_not_blind_the_device(site, change, words):
    agent = _add(site)
    site.deploy("1")
    site.publish("2", **change)
    site.client.keep_comparison(
        MODEL, Comparison(old="1", new="2", checks=(), settled_by_labels=True)
    )
    planes = itertools.cycle(np.eye(3, dtype=np.float32).repeat(SIDE * SIDE, axis=1))

    def ask():
        return agent.dispatcher.ask(Infer(0, MODEL), next(planes).tobytes()).installed.version

    with Traffic(ask, threads=1) as traffic:
        ended = site.roll_out("2", **USUAL)
    assert (words in ended["reason"], set(traffic.answers)) == (True, {"1"})


@pytest.mark.slow
def test_one_repeated_disagreement_refuses_nothing(site):
    agent = _add(site)
    site.deploy("1")
    site.publish("2", fault="needs light")
    site.start_rollout("2", **USUAL)
    eventually(lambda: agent.status.phase == "shadowing")
    eventually(lambda: agent.ask(DIM[1]) and agent.dispatcher.shadow.seen.offered > 15)
    assert (agent.status.phase, agent.status.agreement.compared) == ("shadowing", 4)
