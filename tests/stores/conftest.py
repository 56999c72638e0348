import pytest

from tests.support.redis import RedisServer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "streams.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def server(tmp_path):
    """A Redis server of the test's own."""
    with RedisServer(tmp_path) as running:
        yield running
