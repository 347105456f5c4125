from contextlib import closing

import pytest

from tests.support.processes import AgentProcess
from tests.support.site import Site


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """A site, and an agent process that serves version 1. The tests of a module share them."""
    with closing(Site(tmp_path_factory.mktemp("serving"))) as site:
        agent = AgentProcess(site.enrol("one").folder)
        try:
            agent.start()
            site.deploy("1")
            yield site, agent
        finally:
            agent.kill()
