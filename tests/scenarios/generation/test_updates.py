"""A language model changes its release while it answers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import language
from tests.support.chats import ENDLESS, open_fleet
from tests.support.language import END, NAME, write_gguf
from tests.support.processes import AGENT, OPERATOR, Traffic, call
from tests.support.waiting import eventually


@pytest.mark.slow
def test_an_answer_finishes_on_its_release_and_a_new_prompt_travels_alone(own_fleet):
    fleet, versions = own_fleet, set()
    fleet.publish("2", system="Be brief.")
    stream = fleet.ask(stream=True, max_tokens=3000, **ENDLESS)
    (server,) = fleet.servers()
    rollout = fleet.site.start_rollout("2", model=NAME, limits={"trial_seconds": 0})
    with ThreadPoolExecutor() as pool:
        chunks = pool.submit(list, stream)
        while not chunks.done() and "2" not in versions:  # Slows it down, but lets it advance.
            server.suspend()
            time.sleep(0.3)
            server.resume()
            time.sleep(0.005)
            versions.add(fleet.client.models.retrieve(NAME).version)
    assert versions == {"1", "2"}
    assert {it.version for it in chunks.result()} == {"1"}
    assert chunks.result()[-1].choices[0].finish_reason == "length"
    assert fleet.site.wait(rollout)["state"] == "completed"
    manifest = (fleet.folder / "r2/x86-cpu/manifest.json").stat().st_size
    assert fleet.site.member(rollout)["bytes_received"] < manifest + 20_000
    assert fleet.site.steer(rollout, "rollback")["state"] == "rolled-back"
    assert fleet.ask().version == "1"


@pytest.mark.slow
def test_where_two_do_not_fit_one_stops_first(tmp_path, require):
    (config := tmp_path / "agent.toml").write_text('memory_budget = "200MB"\n')
    for fleet in open_fleet(tmp_path, require, "--config", config):
        rollout = fleet.deploy("2", system="Be brief.")
        assert ("stopping_first" in fleet.site.events(), fleet.ask().version) == (True, "2")
        assert fleet.site.steer(rollout, "rollback")["state"] == "rolled-back"
        assert (fleet.ask().version, len(fleet.servers())) == ("1", 1)


@pytest.mark.slow
def test_a_first_wave_shadows_live_chats_and_refuses_other_answers(own_fleet):
    fleet, done = own_fleet, threading.Event()
    fleet.publish("2", system="Be brief.")
    write_gguf(fleet.folder / "other.gguf", answer=f"Valves leak badly;{END}")
    fleet.publish("3", "other.gguf")

    def traffic():
        while not done.wait(0.01):
            assert fleet.ask(language.text(time.monotonic_ns(), 1)).choices[0].message.content

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(traffic)
        try:
            good, bad = (
                fleet.site.roll_out(
                    it, model=NAME, min_samples=30, min_agreement=0.6, accept_changes=True
                )
                for it in "23"
            )
        finally:
            done.set()
    asking.result()
    assert (good["state"], bad["state"], fleet.ask().version) == ("completed", "halted", "2")
    assert "endings" in {it["gate"] for it in good["gates"]}


@pytest.mark.slow
def test_a_pin_a_rollback_and_a_bundle_break_no_stream(own_fleet):
    fleet, site, bundle = own_fleet, own_fleet.site, own_fleet.folder / "chat.bundle"
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    rollout = fleet.deploy("2", system="Be brief.")
    fleet.publish("3", system="Be kind.")
    fleet.client = fleet.client.with_options(max_retries=0)

    def stream():
        chunks = list(fleet.ask(stream=True, max_tokens=300, **ENDLESS))
        (version,) = {it.version for it in chunks}
        assert chunks[-1].choices[0].finish_reason == "length"
        return version

    def await_streams_of(version):
        before = traffic.answers[version]
        eventually(lambda: traffic.failures or traffic.answers[version] > before + 2, 120)

    with Traffic(stream) as traffic:
        await_streams_of("2")
        call(OPERATOR, "device", "pin", "one", f"{NAME}:1", env=login)
        await_streams_of("1")
        call(OPERATOR, "device", "unpin", "one", NAME, env=login)
        eventually(lambda: fleet.ask().version == "2", 120)
        call(OPERATOR, "rollout", "rollback", rollout["id"], env=login)
        await_streams_of("1")
        call(OPERATOR, "release", "export", f"{NAME}:3", "--out", bundle, env=login)
        site.stop()
        call(AGENT, "install", bundle, "--state", fleet.agent.folder)
        await_streams_of("3")
    assert traffic.failures == []
