"""Damage, and the awkward moments at which it can come."""

import errno
import os
import threading

import pytest

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.commands import as_owner_of
from edgefleet_agent.state.record import Record
from edgefleet_common.errors import UnavailableError
from tests.support.releases import BLACK, MODEL, picture
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker


@pytest.fixture
def agent(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    return agent


def _damage(agent, version):
    for manifest in agent.folder.glob("models/*/*/*/manifest.json"):
        if f'"version": "{version}"' in manifest.read_text():
            manifest.with_name("model.onnx").write_bytes(b"decayed")


def _serves_again(agent, version):
    eventually(lambda: agent.dispatcher.is_ready and not agent.dispatcher.outage)
    agent.await_version(version)


def test_the_only_model_is_mended_each_time_it_decays(agent):
    for _ in range(2):
        _damage(agent, "1")
        agent.dispatcher.active.worker.stop()
        _serves_again(agent, "1")


@pytest.mark.slow
def test_a_bundle_mends_the_release_that_it_holds(site, agent, monkeypatch):
    site.client.export(f"{MODEL}:1", bundle := site.folder / "bundle")
    site.stop()
    _damage(agent, "1")
    eventually(
        lambda: agent.restart(launch=ThreadWorker).device.model(MODEL).supervisor.has_run.wait(9)
    )
    install_bundle(agent.device, bundle)
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_failed_update_stops_neither_a_repair_nor_another_artifact(site):
    broken = set()

    def launch(load, seconds, check):
        if load.target in broken:
            raise UnavailableError("The runtime was removed.")
        return ThreadWorker(load, seconds, check)

    agent = site.add(stand_in="jetson", launch=launch)
    site.deploy("1")
    site.deploy("2", targets=("cpu", "jetson"))
    site.publish("3", fault="swapped")
    site.roll_out("3")
    _damage(agent, "2")
    broken.add("jetson")
    _serves_again(agent.restart(launch=launch), "2")
    assert agent.status.serving.target == "cpu"


def test_a_damaged_fallback_is_fetched_again_when_it_is_needed(site, agent):
    site.deploy("2", {"trial_seconds": 0, "trial_requests": 0})
    eventually(lambda: agent.dispatcher.standby is None)
    _damage(agent, "1")
    site.client.withdraw(f"{MODEL}:2")
    agent.await_version("1")


def test_a_withdrawn_release_does_not_answer_as_the_standby(site, agent):
    site.deploy("2")
    assert agent.dispatcher.standby
    site.client.withdraw(f"{MODEL}:1")
    eventually(lambda: agent.dispatcher.standby is None)


@pytest.mark.slow
def test_an_ordered_rollback_needs_no_disk_and_waits_for_no_other_model(site, monkeypatch):
    stuck = threading.Event()

    def launch(load, seconds, check):
        while "/shapes/" in load.release:
            stuck.wait(0.05)
            check()
        return ThreadWorker(load, seconds, check)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    agent = site.add(launch=launch)
    site.deploy("1")
    second = site.deploy("2", {"trial_seconds": 0, "trial_requests": 0})
    site.publish("1", name="shapes")
    slow = site.start_rollout("1", model="shapes")
    eventually(lambda: site.member(slow)["state"] == "proving")
    monkeypatch.setattr(Record, "save", full)
    assert site.steer(second, "rollback")["counts"] == {"rolled-back": 1}
    assert agent.serves() == "1"


def test_a_faulty_first_release_stays_and_is_reported_as_failed(site):
    agent = site.add(launch=ThreadWorker)
    rollout = site.deploy("1", fault="nan")
    for _ in range(3):
        with pytest.raises(Exception, match="NaN"):
            agent.ask(BLACK)
    eventually(lambda: site.member(rollout)["state"] == "failed")
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_huge_picture_is_not_the_models_memory(site):
    agent = site.add()
    site.deploy("1")
    site.deploy("2", {"memory_bytes": agent.dispatcher.active.worker.memory_bytes() + 80 * 10**6})
    huge = picture("red", (8000, 6000))
    assert [agent.ask(huge) for _ in range(4)] == [("2", "red")] * 4
    assert agent.status.failure is None


@pytest.mark.slow
def test_a_better_artifact_that_is_added_later_is_taken(site):
    agent = site.add(stand_in="jetson", launch=ThreadWorker)
    site.deploy("1")
    site.deploy("1", targets=("cpu", "jetson"))
    eventually(lambda: agent.status.serving.target == "jetson")


@pytest.mark.slow
@pytest.mark.parametrize("record", ["trust", "identity"])
def test_with_both_copies_of_a_record_lost_it_serves_and_can_enrol_again(site, agent, record):
    agent.stop()
    for path in agent.folder.glob(f"{record}.*"):
        path.write_bytes(b"")
    assert agent.start(launch=ThreadWorker).serves() == "1"
    agent.stop()
    if record == "identity":
        site.client.revoke_device("one")
    again = site.enrol("one").start(launch=ThreadWorker)
    site.deploy("2")
    assert (again.serves(), again.status.previous) == ("2", "1")


def test_root_leaves_files_that_the_agents_user_can_read(require, tmp_path):
    require(os.geteuid() == 0, "root")
    os.chown(tmp_path, 4321, 4321)
    if (child := os.fork()) == 0:  # So that no other test's thread loses its rights.
        os.chdir(tmp_path)
        with as_owner_of(tmp_path):
            os.mkdir("written")  # noqa: PTH102
        os._exit(os.geteuid())
    assert os.waitpid(child, 0)[1] == 0
    assert (tmp_path / "written").stat().st_uid == 4321


@pytest.mark.slow
def test_the_report_counts_an_outage_in_which_nothing_served(site, agent):
    assert agent.serves() == "1"
    agent.dispatcher.mark_unavailable("Nothing loads.")
    eventually(lambda: "fallback" in site.alerts())
    assert [(it["version"], it["fallbacks"]) for it in site.client.report()] == [("1", 1)]
