"""Models of text on a real agent."""

import numpy as np
import pytest

from edgefleet_builder import build
from tests.builder.text_models import sentence, text_project
from tests.support.processes import OPERATOR, Traffic, call, call_json


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))

    def make(task, version="1"):
        spec = text_project(tmp_path, task, name=task, version=version)
        out = tmp_path / f"{task}-{version}"
        assert build(spec, ["cpu", "x86-cpu"], out).passed
        return out

    return make


def test_a_device_embeds_and_classifies_and_shadows_an_embedding(site, agent_process, release):
    agent_process.start()
    site.await_online("one")
    for task in ("classification", "embedding"):
        site.client.publish(folder := release(task))
        assert site.roll_out("1", model=task)["state"] == "completed"

    def ask(model, text="the LEAK is hot"):
        return agent_process.post(None, model, json={"text": text}).raise_for_status().json()

    assert ask("classification")["predictions"][0]["label"] == "alarm"
    reply = ask("embedding")
    assert reply.keys() == {"model", "version", "id", "embedding"}
    assert np.linalg.norm(reply["embedding"]) == pytest.approx(1, abs=1e-5)
    (file := folder.with_name("note.txt")).write_text("the LEAK is hot\n")
    assert np.allclose(call_json(OPERATOR, "run", folder, file)[0]["embedding"], reply["embedding"])
    assert "(64 values)" in call(OPERATOR, "run", folder, file).stdout
    assert agent_process.post(b"\x89PNG", "embedding").status_code == 400

    site.client.publish(release("embedding", "2"))
    with Traffic(lambda: ask("embedding", sentence(1))["version"], threads=1) as traffic:
        rollout = site.roll_out("2", model="embedding", min_agreement=0.99)
    assert (rollout["state"], traffic.failures) == ("completed", [])
    assert site.client.device("one")["models"]["embedding"]["version"] == "2"


@pytest.mark.slow
def test_a_device_without_the_tokenizer_package_is_passed_over(site, release, monkeypatch):
    site.add("able")
    monkeypatch.setattr("edgefleet_agent.hello.find_spec", lambda name: None)
    site.add("bare")
    site.client.publish(release("embedding"))
    member = site.member(site.roll_out("1", model="embedding"), "bare")
    assert member["state"] == "skipped"
    assert "extra `text`" in member["reason"]
