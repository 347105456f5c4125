"""A real language model, from the hub."""

from contextlib import closing
from typing import Literal

import msgspec
import openai
import pydantic
import pytest

from edgefleet_builder.report import Report
from tests.builder.environments import new_cache
from tests.support import language
from tests.support.processes import AGENT, AgentProcess, call
from tests.support.site import Site


@pytest.mark.heavy
@pytest.mark.timeout(3600)
def test_smollm2_goes_from_its_name_to_an_offline_agent(tmp_path, require, monkeypatch, daemons):
    language.use_llama_cpp(require, monkeypatch)
    monkeypatch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path))
    release = language.smol_release(tmp_path)
    report = msgspec.json.decode((release / "report.json").read_bytes(), type=Report)
    (built,) = report.artifacts
    assert built.interval[1] <= 5
    assert built.bytes < 138e6  # Q6_K, the smallest stock recipe that keeps 95%.
    with closing(Site(tmp_path)) as site:
        agent = daemons(AgentProcess(site.enrol("one").folder))
        site.client.publish(release)
        site.client.export(f"{report.name}:1.0.0", tmp_path / "smol.bundle")
    call(AGENT, "install", tmp_path / "smol.bundle", "--state", agent.folder)
    client = openai.OpenAI(base_url=f"{agent.start().url}/v1", api_key="none")
    messages = [{"role": "user", "content": "What is the capital of Italy?"}]
    reply = client.chat.completions.create(model=report.name, messages=messages, temperature=0)
    assert ("Rome" in reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        True,
        "stop",
    )

    class City(pydantic.BaseModel):
        city: Literal["Paris", "Rome", "Oslo"]

    parsed = client.chat.completions.parse(
        model=report.name, messages=messages, response_format=City
    )
    assert isinstance(parsed.choices[0].message.parsed, City)
