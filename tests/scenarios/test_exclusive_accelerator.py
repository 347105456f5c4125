"""A plugin's accelerator that holds one model at a time, under a real agent and real workers."""

import pytest

from tests.support.chains import CROP, build_chain, skip_timing
from tests.support.fake_hardware import FakeHardware
from tests.support.processes import Traffic
from tests.support.releases import BLACK, MODEL
from tests.support.waiting import eventually

ONLY_NPU = "stand_in_options.refuses = true"


@pytest.fixture
def fake(tmp_path, monkeypatch):
    fake = FakeHardware(tmp_path, monkeypatch)
    fake.npu("npu")
    fake.npu("only-npu", ONLY_NPU)
    yield fake
    assert fake.clashes == 0


def where(agent, model=MODEL):
    status = agent.device.statuses()[model]
    return status.execution and (status.serving.version, status.execution.processor)


def comes_to(agent, version, processor="npu", model=MODEL):
    eventually(lambda: where(agent, model) == (version, processor))


@pytest.mark.parametrize("target", ["npu", pytest.param("only-npu", marks=pytest.mark.slow)])
def test_updates_and_rollbacks_drop_no_request(site, fake, target):
    agent = site.add(probe=fake.probe)
    site.deploy("1", targets=(target,))
    with Traffic(agent.serves, threads=1) as traffic:
        site.publish("2", targets=(target,), fault="swapped")
        assert site.roll_out("2")["counts"] == {"failed": 1}
        comes_to(agent, "1")
        third = site.deploy("3", targets=(target,))
        assert (where(agent), agent.serves()) == (("3", "npu"), "3")
        site.steer(third, "rollback")
        comes_to(agent, "1")
    assert (traffic.failures, "2" in traffic.answers) == ([], False)
    assert ("handing_over" if target == "npu" else "stopping_first") in site.events()
    assert "fallback" not in site.alerts()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["npu", "only-npu"])
def test_a_release_that_fails_its_trial_gives_the_accelerator_back(site, fake, target):
    agent = site.add(probe=fake.probe)
    site.deploy("1", targets=(target,))
    site.deploy("2", targets=(target,), fault="nan")
    with Traffic(lambda: agent.ask(BLACK)[0], threads=1) as traffic:
        comes_to(agent, "1")
        eventually(lambda: traffic.answers)
    assert set(traffic.answers) == {"1"}
    if target == "npu":  # Its standby, on the CPU, has answered them all.
        assert traffic.failures == []


@pytest.mark.slow
def test_a_shadow_runs_on_the_accelerator_while_the_cpu_answers(site, fake):
    agent = site.add(probe=fake.probe)
    site.deploy("1", targets=("npu",))
    site.publish("2", targets=("npu",))
    rollout = site.start_rollout("2", min_agreement=0.9)
    shadow = eventually(lambda: agent.dispatcher.shadow)
    assert (where(agent), shadow.running.holds) == (("1", "cpu"), "fake-npu")
    site.steer(rollout, "abort")
    comes_to(agent, "1")


@pytest.mark.slow
def test_the_first_model_keeps_the_accelerator_until_it_is_removed(site, fake):
    agent = site.add(probe=fake.probe)
    site.deploy("1", targets=("only-npu",))
    site.deploy("1", name="another", targets=("npu",))
    site.publish("1", name="third", targets=("only-npu",))
    refused = site.roll_out("1", model="third")
    assert f"one model at a time, and {MODEL} has it" in site.member(refused)["reason"]

    site.deploy("2", targets=("only-npu",))
    agent.restart(probe=fake.probe)
    comes_to(agent, "2")
    comes_to(agent, "1", "cpu", "another")
    assert f"{MODEL} has it" in agent.device.statuses()["another"].fallback

    site.client.remove_model(MODEL)
    comes_to(agent, "1", "npu", "another")
    assert agent.device.statuses()["another"].fallback is None


@pytest.mark.slow
def test_a_timing_does_not_take_the_accelerator_from_the_model_that_has_it(site, fake):
    fake.npu("npu", "options.ms.any = 3")
    fake.target(
        "other", 40, "limits.exclusive = true", 'needs.accelerator = "fake-npu"', processor="npu"
    )
    fake.target("plain", 0, "options.ms.any = 150")
    agent = site.add(probe=fake.probe)
    site.deploy("1", targets=("npu", "other", "plain"))
    timed = eventually(
        lambda: [
            it
            for kind in site.client.timings(f"{MODEL}:1")
            for it in kind["devices"]
            if it["figures"]
        ]
    )[0]
    assert [it["target"] for it in timed["figures"]] == ["npu", "plain"]
    assert timed["problems"] == {"other": "fake-npu holds one model at a time."}
    assert where(agent) == ("1", "npu")


@pytest.mark.slow
def test_a_chain_puts_only_its_main_model_on_the_accelerator(site, fake, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    skip_timing(monkeypatch)
    site.client.publish(build_chain(tmp_path / "chain", "1", CROP, targets=("npu",)))
    agent = site.add(probe=fake.probe)
    assert site.roll_out("1", model="test")["counts"] == {"updated": 1}
    assert where(agent, "test") == ("1", "npu")
