"""The installer's enrolment, with a real agent and a stand-in for systemd."""

import pytest

from edgefleet_server.installer.board import enrolling, system
from edgefleet_server.installer.board.system import InstallError
from tests.support.processes import AGENT, AgentProcess

pytestmark = pytest.mark.slow


@pytest.fixture
def service(site, tpm, daemons, monkeypatch):
    agent, run = daemons(AgentProcess(site.folder / "state", tpm.env)), system.run

    def instead(program, *words, **_user):
        if program != "systemctl":
            return run(*AGENT, *words)
        if words[0] == "show":
            return "active\n" if agent.process and agent.process.poll() is None else "inactive\n"
        return {"start": agent.start, "stop": agent.stop}[words[0]]()

    for module in (enrolling, system):
        monkeypatch.setattr(module, "run", instead)
    monkeypatch.setattr(enrolling, "STATE", agent.folder)
    monkeypatch.setenv("TPM2TOOLS_TCTI", tpm.address)
    return agent


def test_a_board_whose_tpm_was_cleared_serves_until_a_line_can_enrol_it(site, tpm, service):
    def paste(name=None, has_a_use_left=True):
        token = site.client.create_token()["token"]
        return enrolling.enrol(token, name, has_a_use_left=has_a_use_left)

    first = paste("one")
    service.start()
    site.deploy("1")
    service.stop()
    tpm.clear()
    assert service.start().serves() == "1"

    with pytest.raises(InstallError, match="used up"):
        paste(has_a_use_left=False)
    with pytest.raises(InstallError, match="The server refused"):
        paste("one")  # Its name is still taken.
    assert service.serves() == "1"
    assert paste("two") == site.client.device("two")["id"] != first
    assert service.start().serves() == "1"
