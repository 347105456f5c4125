"""Power cuts, decaying files, and disks that are full or read-only."""

import shutil
import subprocess
from contextlib import closing

import pytest

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.state.journal import state_record
from tests.support.marks import slow
from tests.support.power import PowerCuts, unpack
from tests.support.releases import MODEL
from tests.support.shortages import fill
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker


def _offline(monkeypatch):
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)


def _export(site, version):
    site.client.export(f"{MODEL}:{version}", bundle := site.folder / f"{version}.bundle")
    return bundle


@pytest.mark.parametrize("step", [17, slow(1)])
def test_a_power_cut_at_durable_writes_of_an_update_and_a_rollback(site, monkeypatch, step):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1", ballast=40_000)
    with monkeypatch.context() as patch, closing(PowerCuts(agent.folder, patch)) as cuts:
        second = site.deploy("2", {"trial_seconds": 0, "trial_requests": 0}, ballast=60_000)
        eventually(lambda: agent.status.phase == "steady")
        site.steer(second, "rollback")
        agent.stop()
    site.publish("3")
    bundle = _export(site, "3")
    _offline(monkeypatch)

    served = []
    for number, image in enumerate(cuts.images[::step]):
        booted = site.agent_on(unpack(image, site.folder / f"cut-{number}"))
        served.append(booted.start(launch=ThreadWorker).serves())
        assert booted.status.fallback is None
        install_bundle(booted.device, bundle)
        assert booted.serves() == "3"
        booted.stop()
    assert len(cuts.images) > 30
    assert set(served) == {"1", "2"}


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "bit-flipped": lambda data: (
        data[: (at := len(data) // 2)] + bytes([data[at] ^ 4]) + data[at + 1 :]
    ),
}


@pytest.mark.parametrize("damage", [slow("emptied"), slow("truncated"), "bit-flipped"])
@pytest.mark.slow
def test_each_state_file_damaged_in_turn(site, damage):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    site.deploy("2")
    agent.stop()
    files = [it.relative_to(agent.folder) for it in agent.folder.rglob("*") if it.is_file()]
    assert len(files) > 15

    for number, file in enumerate(files):
        folder = site.folder / f"damaged-{number}"
        shutil.copytree(agent.folder, folder, ignore=shutil.ignore_patterns("*.sock"))
        (folder / file).write_bytes(DAMAGE[damage]((folder / file).read_bytes()))
        booted = site.agent_on(folder).start(launch=ThreadWorker)
        assert booted.serves() in ("1", "2"), file
        booted.await_version("2")
        eventually(lambda it=booted: it.status.phase != "fetching" and not it.status.fallback)
        assert booted.status.failure is None, file
        booted.stop()


@pytest.fixture
def cramped(small_disk, site):
    agent = site.agent_on(shutil.move(site.enrol("one").folder, small_disk / "state")).start()
    site.deploy("1")
    return agent


@pytest.mark.slow
@pytest.mark.parametrize("leaving", [0, 1_000_000])
def test_the_disk_full_before_a_download(small_disk, site, cramped, leaving):
    fill(small_disk, leaving)
    site.publish("2", ballast=2_000_000)
    rollout = site.start_rollout("2")
    eventually(lambda: any(word in site.member(rollout)["reason"] for word in ("space", "disk")))
    assert cramped.restart().serves() == "1"

    (small_disk / "filler").unlink()
    assert site.wait(rollout)["state"] == "completed"


def test_the_disk_fills_during_a_download(small_disk, site, cramped):
    site.client.change_device("one", bytes_per_second=1_000_000)
    site.publish("2", ballast=2_000_000)
    rollout = site.start_rollout("2")
    eventually(lambda: cramped.status.bytes_received > 200_000)
    fill(small_disk)
    eventually(lambda: cramped.status.delay)
    assert cramped.serves() == "1"

    (small_disk / "filler").unlink()
    assert site.wait(rollout)["state"] == "completed"


@pytest.mark.parametrize("way", ["ordered", slow("withdrawn"), slow("by hand")])
def test_a_rollback_on_a_full_disk_holds_after_a_restart_with_no_network(
    small_disk, site, cramped, way
):
    second = site.deploy("2")
    fill(small_disk)
    if way == "ordered":
        site.client.rotate_key("assignment")  # The device must then record a new root too.
        site.steer(second, "rollback")
    elif way == "withdrawn":
        site.client.withdraw(f"{MODEL}:2")
    else:
        cramped.device.roll_back(MODEL)
    cramped.await_version("1")
    fill(small_disk)  # Another program takes whatever is freed.
    assert state_record(cramped.folder).load().models[MODEL].current.version == "1"
    site.stop()
    assert cramped.restart().serves() == "1"


@pytest.mark.slow
def test_the_first_settings_last_though_the_disk_is_full(small_disk, site, cramped):
    fill(small_disk)
    site.client.wait_for_settings(site.client.set_settings({"threads": 2})["change"]["id"])
    site.stop()
    assert cramped.restart().device.settings.now.threads == 2


@pytest.mark.slow
def test_a_read_only_folder_still_serves_reports_and_rolls_back(small_disk, site, cramped):
    def remount(mode):
        subprocess.run(["mount", "-o", f"remount,{mode}", small_disk], check=True)

    site.deploy("2")
    cramped.stop()
    remount("ro")
    assert cramped.start().serves() == "2"
    cramped.device.roll_back(MODEL)
    assert cramped.serves() == "1"
    eventually(lambda: "rolled_back" in site.events())

    site.publish("3")
    rollout = site.start_rollout("3")
    eventually(lambda: "Read-only" in site.member(rollout)["reason"])
    remount("rw")
    assert site.wait(rollout)["state"] == "completed"
    assert site.events().count("rolled_back") == 1
