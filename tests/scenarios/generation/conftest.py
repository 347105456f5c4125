import pytest

from tests.support.chats import open_fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, require):
    yield from open_fleet(tmp_path_factory.mktemp("generation"), require)


@pytest.fixture
def own_fleet(tmp_path, require):
    yield from open_fleet(tmp_path, require)
