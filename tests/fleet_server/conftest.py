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
