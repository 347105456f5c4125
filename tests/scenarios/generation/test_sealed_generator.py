"""llama.cpp runs a model that is only ever encrypted on the disk."""

from contextlib import closing

import pytest

import edgefleet
from tests.support import language
from tests.support.chats import Fleet
from tests.support.swtpm import holding
from tests.support.waiting import eventually


@pytest.mark.slow
def test_a_generator_answers_from_memory(tmp_path, require, monkeypatch, tpm):
    language.use_llama_cpp(require, monkeypatch)
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    with closing(Fleet(tmp_path)) as fleet:
        fleet.agent.env = tpm.env
        fleet.start()
        edgefleet.build(language.chat_spec(tmp_path, sealed=True), ["x86-cpu"], tmp_path / "out")
        fleet.site.client.publish(tmp_path / "out")
        eventually(lambda: fleet.site.client.device("one")["protection"]["state"] == "sealed")
        assert fleet.site.roll_out("1", model=language.NAME)["state"] == "completed"
        assert fleet.ask().choices[0].message.content == language.ANSWER
        assert not holding(fleet.agent.folder, b"general.architecture")
        (server,) = fleet.servers()
        assert any(it.startswith("/dev/shm/edgefleet-") for it in server.cmdline())
        fleet.agent.stop()
