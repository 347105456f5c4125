"""A made-up language model behind OpenAI's client, on a real agent and a real llama.cpp."""

import json
from contextlib import closing

import openai
import pytest

import edgefleet
from tests.support import language
from tests.support.language import NAME, chat_spec, write_gguf
from tests.support.processes import AgentProcess
from tests.support.site import Site
from tests.support.waiting import eventually

ENDLESS = {"logit_bias": {"1": -100}, "temperature": 1.5}
CONTEXT = 16_384


def in_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


class Fleet:
    """A site with one agent process, and a made-up generator's files."""

    def __init__(self, folder):
        self.folder, self.site = folder, Site(folder)
        self.agent = AgentProcess(self.site.enrol("one").folder)
        write_gguf(folder / "model.gguf")

    def start(self, *options):
        self.agent.start(*options)
        self.client = openai.OpenAI(base_url=f"{self.agent.url}/v1", api_key="none")

    def close(self):
        self.agent.kill_family()
        self.site.close()

    def publish(self, version, source="model.gguf", **settings):
        settings = {"context": CONTEXT, "concurrency": 2} | settings
        spec = chat_spec(self.folder, version, source, generation=settings)
        edgefleet.build(spec, ["x86-cpu"], out := self.folder / f"r{version}")
        self.site.client.publish(out)
        return out

    def deploy(self, version, **settings):
        self.publish(version, **settings)
        eventually(lambda: "llama.cpp" in json.dumps(self.site.client.device("one")))
        rollout = self.site.roll_out(version, model=NAME)
        assert rollout["state"] == "completed", rollout
        return rollout

    def ask(self, text="Report", **options):
        messages = [{"role": "user", "content": text}]
        given = {"model": NAME, "messages": messages, "temperature": 0} | options
        return self.client.chat.completions.create(**given)

    def servers(self):
        return [it for worker in self.agent.workers() for it in worker.children()]


def open_fleet(folder, require, *options):
    with pytest.MonkeyPatch.context() as patch:
        language.use_llama_cpp(require, patch)
        patch.setenv("EDGEFLEET_CACHE", str(folder / "cache"))
        with closing(Fleet(folder)) as fleet:
            fleet.start(*options)
            fleet.deploy("1")
            yield fleet
