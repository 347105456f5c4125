"""What the server does with a release of the agent, short of running it."""

import pytest

from edgefleet import pack_agent
from edgefleet_agent import hello
from edgefleet_agent.selfupdate.updater import AgentUpdater
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.manifest import AGENT
from tests.support.agents import TAG, write_wheel
from tests.support.browser import press
from tests.support.waiting import eventually

RELEASE = f"{AGENT}:7.0"


def pack(site, tag=TAG):
    pack_agent([write_wheel(site.folder, "edgefleet", "7.0", {}, tag)], site.folder / "out")
    return site.folder / "out"


def test_devices_that_cannot_take_it_are_named_with_the_reason(site, monkeypatch):
    site.enrol("other")
    site.add("unable")  # It shares this process, so it cannot be replaced.
    with monkeypatch.context() as patch:
        patch.setattr(hello, "FEATURES", hello.FEATURES - {"agent-update"})
        site.enrol("old")
    site.client.publish(pack(site, "cp310-cp310-linux_riscv64"))

    def why_not(name):
        with pytest.raises(EdgefleetError) as refusal:
            site.client.start_rollout(RELEASE, select={"name": name})
        return str(refusal.value)

    assert "cp310-riscv64 is not its platform" in why_not("other")
    assert "needs a newer agent, with agent-update" in why_not("old")
    eventually(lambda: "needs an agent that can update itself" in why_not("unable"))


def test_what_is_only_for_models_is_refused(site, tmp_path):
    site.enrol("one")
    site.client.publish(pack(site))
    for plan in ({"min_agreement": 0.9}, {"limits": {"latency_ms": 5}}):
        with pytest.raises(EdgefleetError, match="are for models"):
            site.client.start_rollout(RELEASE, **plan)
    with pytest.raises(EdgefleetError, match="cannot carry the agent"):
        site.client.export(RELEASE, tmp_path / "bundle")
    assert site.client.start_rollout(RELEASE)["plan"]["min_samples"] == 0


@pytest.mark.slow
def test_the_dashboard_shows_it_and_the_report_on_models_does_not(site, page, monkeypatch):
    monkeypatch.setattr(
        AgentUpdater, "is_enabled", True
    )  # Far enough to be ordered, and to refuse.
    site.add()
    page.goto("/releases")
    press(page, "Upload a release")
    page.get_by_label("Release folder").set_input_files(pack(site))
    press(page, "Upload and sign")
    page.wait_for_url(f"/releases/{AGENT}/7.0")
    assert site.roll_out("7.0", model=AGENT)["state"] == "halted"
    assert site.client.report() == []
    for path, words in {
        "/": AGENT,
        "/devices": "base",
        "/devices/one": "not to update itself",
        "/releases": RELEASE,
        f"/releases/{AGENT}/7.0": "The agent, for Python 3.",
        "/rollouts/1": "not to update itself",
    }.items():
        assert page.goto(path).status == 200
        assert words in page.locator("main").text_content(), path
        for link in page.locator("main a[href^='/releases/']").all():
            assert page.request.get(link.get_attribute("href")).ok, path
