from contextlib import closing

import pytest

from tests.support.paper_fleet import PaperFleet, make_template


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return make_template(tmp_path_factory.mktemp("published"))


@pytest.fixture
def paper(published, tmp_path):
    paper = PaperFleet(published, tmp_path / "server")
    with closing(paper.fleet):
        yield paper


@pytest.fixture
def bad(paper):
    """The rollout of 2, which followed one of 1 to the devices a and b."""
    paper.enrol("a", {"side": "north"})
    paper.enrol("b", {"side": "south"})
    paper.roll_out("1")
    return paper.roll_out("2")
